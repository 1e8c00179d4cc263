"""The route that reports the state of the job queues and workers."""

from fastapi import APIRouter

from motionboard.app.dependencies import Admin, CurrentSite
from motionboard.store.jobs.health import Health, get_queue_health

router = APIRouter(tags=["health"])


@router.get("/queue", name="queue")
def read_queue_health(site: CurrentSite, _: Admin) -> Health:
    """Admins: return the queued and running jobs, the workers and recent server errors."""
    return get_queue_health(site)
