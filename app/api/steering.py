"""The route for controllable (steered) prediction."""

from fastapi import APIRouter, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from motionboard.app.dependencies import CurrentSite, CurrentUser
from motionboard.app.long_polling import wait_while_pending
from motionboard.store.boards.service import load_board_benchmark
from motionboard.store.challenges import visibility
from motionboard.store.submissions import steering

router = APIRouter(tags=["comparison"])


class Steered(BaseModel):
    motion: list[list[list[float]]] = Field(description="Frames, joints with the pelvis, xyz")


@router.post("/submissions/{id}/steer", name="steer")
async def steer_prediction(
    http_request: Request, site: CurrentSite, user: CurrentUser, id: int, request: steering.Request
) -> Steered:
    """Return one future of one window, offset along the model's learned directions."""
    submission = await run_in_threadpool(visibility.get_submission, site, user, id)
    request_id = await run_in_threadpool(steering.create_request, site, user, submission, request)
    timeout_s = steering.REQUEST_TIMEOUT.total_seconds()
    await wait_while_pending(http_request, steering.find_pending_requests, request_id, timeout_s)
    protocol = load_board_benchmark(site, submission.board).protocol
    motion = await run_in_threadpool(steering.consume_result, site, protocol, request_id)
    if motion is None:
        raise HTTPException(503, "No worker responded in time. Try again shortly")
    return Steered(motion=motion.astype(float).round(5).tolist())
