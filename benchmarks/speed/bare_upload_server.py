"""The upload baseline: a server that only writes each request's body to a file."""

import sys
from pathlib import Path

import uvicorn
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send


async def app(scope: Scope, receive: Receive, send: Send) -> None:
    target = Path(sys.argv[2])
    target.unlink(missing_ok=True)
    with target.open("wb") as file:
        async for chunk in Request(scope, receive).stream():
            file.write(chunk)
    await Response()(scope, receive, send)


if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[1]), lifespan="off", log_level="warning")
