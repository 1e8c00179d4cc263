"""The demo command."""

import shlex
import sysconfig

from motionboard.cli.common import open_local_site
from motionboard.cli.servers import LOOPBACK, Port, create_listener, handle_stop_signals, run_server


def run_demo(port: Port = 8000) -> None:
    """Serve two benchmarks of generated motion, with entries, a live training run and an admin."""
    with handle_stop_signals(), open_local_site() as site:
        from motionboard.cli import demo_data
        from motionboard.store.training import service as training_service

        listener = create_listener(LOOPBACK, port)
        password = demo_data.seed_demo(site)
        banner_lines = [
            "",
            f"  User name:   {demo_data.ADMIN_NAME}",
            f"  Password:    {password or 'the one that you set'}",
            f"  Sample file: {demo_data.get_sample_path(site)}",
            *(
                f"  Training:    http://{LOOPBACK}:{listener.getsockname()[1]}/runs/{run.id}"
                for run in training_service.list_active_runs(site, None)
            ),
            "  To use the motionboard command on it, in another terminal:",
            f"    export MOTIONBOARD_HOME={shlex.quote(str(site.home))} "
            f'PATH={shlex.quote(sysconfig.get_path("scripts"))}:"$PATH"',
            "Press Ctrl-C to stop.",
        ]
        run_server(site, listener, with_worker=True, banner="\n".join(banner_lines))
