"""The package works outside the checkout, installed from a wheel and from a git URL."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.stack import Installation, is_responding, wait_until
from tests.support.checkpoints import build_zero_velocity_graph
from tests.support.servers import Account, require_installed

ROOT = Path(__file__).parents[2]
SOURCES = ["app", "evaluator", "migrations", "models", "motionboard", "store", "worker"]
SERVER_LIBRARIES = "alembic", "celery", "fastapi", "pydantic_settings", "sqlalchemy", "torch"


def run_checked(*command, **options):
    process = subprocess.run(
        [str(argument) for argument in command], capture_output=True, text=True, **options
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture
def source(tmp_path):
    directory = tmp_path / "source"
    for name in SOURCES:
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, directory / name, symlinks=True, ignore=ignored)
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, directory)
    return directory


def build_wheel(source):
    # This builds the wheel from the sdist, and so checks both.
    run_checked(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    return next(source.glob("dist/*.whl"))


def create_git_url(source):
    require_installed(shutil.which("git"), "git")
    author = "-c", "user.name=test", "-c", "user.email=test@example.org"
    for arguments in ["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]:
        run_checked("git", *arguments, cwd=source)
    return f"git+{source.as_uri()}"


def read_installed_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".pyc")
    # These two files record the installation source.
    package_files = (path for path in files if path.name not in ("RECORD", "direct_url.json"))
    return {path.relative_to(directory): path.read_bytes() for path in package_files}


def test_installed_package_serves_the_demo_and_scores_submissions(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv = tmp_path / "venv"
    run_checked(sys.executable, "-m", "venv", "--without-pip", venv)
    packages = next(venv.glob("lib/*/site-packages"))
    install = "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target"
    run_checked(
        sys.executable, *install, tmp_path / "from-git", "--no-compile", create_git_url(source)
    )
    run_checked(sys.executable, *install, packages, build_wheel(source))
    assert read_installed_files(tmp_path / "from-git") == read_installed_files(packages)
    shutil.rmtree(source)
    added = {path.name for path in packages.iterdir() if path.suffix != ".dist-info"}
    assert added == {"motionboard", "bin"}

    # Reuse the installed libraries, to need no network, but not the checkout's editable install.
    (packages / "libraries.pth").write_text(str(Path(pytest.__file__).parents[1]))
    python = venv / "bin" / "python"
    module_location = run_checked(
        python, "-c", "import motionboard.store; print(motionboard.store)", cwd=tmp_path
    )
    assert str(packages) in module_location
    with Installation(tmp_path / "home") as site:
        site.spawn_process(
            [python, packages / "bin" / "motionboard", "demo", "--port", str(site.port)]
        )
        wait_until(lambda: is_responding(f"{site.url}/healthz"), 60)
        command = python, "-m", "motionboard"
        options = {"env": site.environment, "cwd": tmp_path}
        token = run_checked(*command, "user", "add", "lab", **options).split()[-1]
        site.environment["MOTIONBOARD_TOKEN"] = token
        sample = site.home / "benchmarks/demo/sample.npz"
        run_checked(
            *command, "submit", "demo", sample, "--method", "Mine", "--server", site.url, **options
        )
        assert "Mine" in Account(site).http.get("/benchmarks/demo?scene=park").text
        (graph := tmp_path / "still.onnx").write_bytes(build_zero_velocity_graph())
        submit = *command, "submit", "demo", graph, "--method", "Run", "--server", site.url
        assert "Verified" in run_checked(*submit, **options)
        assert is_responding(f"{site.url}/static/vendor/swagger-ui/LICENSE")


def test_base_commands_import_no_server_library(raw_directory, synthetic_benchmark, tmp_path):
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({SERVER_LIBRARIES}));"
        "import motionboard; motionboard.Client; from motionboard.cli import main; main()"
    )
    command = sys.executable, "-c", program
    environment = os.environ | {"MOTIONBOARD_HOME": str(tmp_path)}
    run_checked(
        *command,
        "import",
        "mi-motion",
        raw_directory,
        "--name",
        "mine",
        "--no-sealed",
        env=environment,
    )
    run_checked(*command, "inputs", "mine", "-o", tmp_path / "inputs.npz", env=environment)
    assert "gjpe" in run_checked(
        *command, "score", "mine", synthetic_benchmark.sample_path, env=environment
    )
    shutil.copy(synthetic_benchmark.sample_path, copy := tmp_path / "copy.npz")
    compare = "compare", "mine", synthetic_benchmark.sample_path, copy
    run_checked(*command, *compare, "--html", tmp_path / "report.html", env=environment)
    assert 'id="viewer"' in (tmp_path / "report.html").read_text()
    serve = subprocess.run([*command, "serve"], env=environment, capture_output=True, text=True)
    assert "needs the server extra" in serve.stderr
    assert "socialtgcn" in run_checked(*command, "models")
    train = [*command, "train", "hri", "mine", "-o", tmp_path / "hri"]
    assert (
        b"needs the models extra"
        in subprocess.run(train, env=environment, capture_output=True).stderr
    )
