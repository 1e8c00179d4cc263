"""docker-compose.yml is valid, and its commands work on real Postgres and Redis."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
import pytest
import yaml

from benchmarks.stack import Postgres, find_postgres_directory, wait_until
from motionboard.evaluator.benchmark import open_benchmark
from tests.support.servers import Account, require_installed

COMPOSE_FILE = Path(__file__).parents[2] / "docker-compose.yml"
UPGRADE_FILE = COMPOSE_FILE.with_name("docker-compose.upgrade.yml")
SERVICES = yaml.safe_load(COMPOSE_FILE.read_text())["services"]


def test_compose_file_is_valid_has_no_default_secret_and_forwards_settings(tmp_path):
    program = require_installed(shutil.which("docker-compose"), "docker-compose")
    shutil.copy(COMPOSE_FILE, tmp_path)
    settings = {"MOTIONBOARD_PUBLIC_URL": "https://board.example.org", "AWS_REGION": "eu-west-1"}

    def render_config(**variables):
        (tmp_path / ".env").write_text("".join(f"{k}={v}\n" for k, v in variables.items()))
        command = [program, "--profile", "gpu", "config"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert "Set POSTGRES_PASSWORD" in render_config(**settings).stderr
    config = yaml.safe_load(render_config(POSTGRES_PASSWORD="chosen", **settings).stdout)
    upgrade_command = [program, "-f", shutil.copy(UPGRADE_FILE, tmp_path), "config"]
    upgrade = yaml.safe_load(subprocess.check_output(upgrade_command, cwd=tmp_path))
    assert upgrade["volumes"]["postgres"] == config["volumes"]["postgres"]
    [network] = config["networks"]["default"]["ipam"]["config"]
    for name in "web", "worker", "gpu-worker":
        environment = config["services"][name]["environment"]
        assert settings.items() <= environment.items()
        assert environment["FORWARDED_ALLOW_IPS"] == network["subnet"]


def test_postgres_upgrade_copies_the_database_atomically(postgres):
    upgrade = yaml.safe_load(UPGRADE_FILE.read_text())["services"]["upgrade"]
    for key in "image", "volumes":
        assert upgrade[key] == SERVICES["postgres"][key]
    source_url = postgres.create_database()
    with psycopg.connect(source_url) as connection:
        connection.execute("CREATE TABLE entries AS SELECT 'Größe' AS method")
    # Postgres refuses to run as root.
    user = "nobody" if os.geteuid() == 0 else None

    # In memory, since initdb syncs a thousand files.
    with TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as volume:
        data_directory = Path(volume, "18/docker")
        Path(volume).chmod(0o777)
        environment = upgrade["environment"] | {
            "PATH": f"{find_postgres_directory()}:{os.defpath}",
            "PGDATA": str(data_directory),
            "PGPASSWORD": Postgres.PASSWORD,
            "LANG": "C.UTF-8",
            "TMPDIR": volume,
        }

        def run_program(command, url=source_url, text=""):
            options = {"cwd": volume, "user": user, "capture_output": True, "encoding": "utf-8"}
            return subprocess.run(
                command, env=environment | {"SOURCE_URL": url}, input=text, timeout=120, **options
            )

        command = [argument.replace("$$", "$") for argument in upgrade["entrypoint"]]
        assert "does not exist" in run_program(command, f"{source_url}_absent").stderr
        assert not data_directory.exists()
        copied = run_program(command)
        assert copied.returncode == 0, copied.stderr
        assert "nothing was copied" in run_program(command).stderr
        query = run_program(
            ["postgres", "--single", "motionboard"], text="SELECT method FROM entries"
        )
        assert "Größe" in query.stdout


def test_only_web_is_exposed_and_every_service_has_a_health_check():
    assert [name for name, service in SERVICES.items() if "ports" in service] == ["web"]
    assert all("test" in service["healthcheck"] for service in SERVICES.values())


@pytest.mark.parametrize("stopped_site", ["postgres"], indirect=True)
def test_compose_commands_score_a_submission(stopped_site, raw_directory, tmp_path):
    replacements = {
        "postgres:5432/motionboard": stopped_site.settings["database_url"].partition("@")[2],
        "redis:6379": f"127.0.0.1:{stopped_site.redis.port}",
        "${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}": Postgres.PASSWORD,
        "127.0.0.1:8000": f"127.0.0.1:{stopped_site.port}",
        "/data": str(stopped_site.home),
        "/tmp/alive": str(tmp_path / "alive"),
    }

    def localize_text(text):
        text = re.sub(r"\$\{\w+:-(.*)\}", r"\1", text)
        for original, replacement in replacements.items():
            text = text.replace(original, replacement)
        return {"0.0.0.0": "127.0.0.1", "8000": str(stopped_site.port)}.get(text, text)

    def is_healthy(name):
        kind, *check = map(localize_text, SERVICES[name]["healthcheck"]["test"])
        command = check if kind == "CMD" else ["sh", "-c", *check]
        return (
            subprocess.run(command, env=stopped_site.environment, capture_output=True).returncode
            == 0
        )

    stopped_site.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for name in "web", "worker":
        stopped_site.environment |= {
            k: localize_text(v) for k, v in SERVICES[name]["environment"].items()
        }
        assert not is_healthy(name)
        process = stopped_site.spawn_process(
            [localize_text(argument) for argument in SERVICES[name]["command"]]
        )
        wait_until(lambda name=name: is_healthy(name))

    admin = Account(
        stopped_site,
        token=stopped_site.run_command("user", "add", "host", "--admin").stdout.split()[-1],
    )
    stopped_site.run_command("import", "mi-motion", raw_directory, "--name", "mine")
    board = open_benchmark(stopped_site.home, "mine")
    assert admin.submit_predictions(board)["status"] == "done"
    assert "Method" in dict(map(reversed, admin.get_ranking(board, scene="street")))
    assert not list(stopped_site.home.glob("*.db"))
    process.terminate()
    assert process.wait(timeout=10) == 0

    if not shutil.which("nvidia-smi"):
        assert (
            "NVIDIA driver"
            in stopped_site.run_command(*SERVICES["gpu-worker"]["command"][1:]).stderr
        )
