"""Write fixtures.tar.xz with release df9e698, which must be on PYTHONPATH. See README.md."""

import hashlib
import io
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import httpx2
import numpy as np
import onnx.parser

from motionboard.evaluator import synthetic
from motionboard.evaluator.synthetic import archive

COMMAND = [sys.executable, "-P", "-m", "motionboard"]
PASSWORD = "release pässword"
DESCRIPTION = """
protocol = "multi-person"
frame_rate = 15
recordings = { units = "m", up = "z" }
windows = { observed = 15, future = 30, shortest_future = 15, horizons_ms = [200, 600, 1000] }
scenes = { hall = "hall", yard = "yard" }
split = { train = ["*/take_[01]"], test = ["*/take_[2-4]"], private = ["*/take_[5-7]"] }
[skeleton]
joints = ["pelvis", "neck", "head", "left_foot", "right_foot"]
parents = [-1, 0, 1, 0, 0]
root = "pelvis"
head = "head"
feet = ["left_foot", "right_foot"]
trunk = ["pelvis", "neck", "head"]
"""
# Repeats the last observed frame 30 times, 1 cm higher.
GRAPH = """
<ir_version: 9, opset_import: ["": 17]>
model (float[windows, persons, 15, 5, 3] observed) => (float[windows, persons, 30, 5, 3] future)
<int64[30] indices = {INDICES}, float[3] offset = {0, 0, 0.01}>
{ repeated = Gather<axis = 2>(observed, indices)  future = Add(repeated, offset) }
""".replace("INDICES", ", ".join(["14"] * 30))
tokens = {}


def run_command(*arguments, text=""):
    options = {"input": text, "text": True, "check": True, "stdout": subprocess.PIPE}
    return subprocess.run([*COMMAND, *arguments], **options).stdout


@contextmanager
def run_server(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    process = subprocess.Popen([*COMMAND, "serve", f"--port={port}", *arguments])
    transport = httpx2.HTTPTransport(retries=7)
    try:
        url = f"http://127.0.0.1:{port}"
        with httpx2.Client(base_url=url, transport=transport, timeout=90) as client:
            yield client
    finally:
        process.terminate()
        process.wait()


def send_request(client, account, method, path, **options):
    headers = {"Authorization": f"Bearer {tokens[account]}"} if account else {}
    return client.request(method, f"/api/v1{path}", headers=headers, **options)


def call_api(*arguments, **options):
    response = send_request(*arguments, **options)
    assert response.is_success, response.text
    return response.json() if response.content else None


def execute_sql(statement):
    with closing(sqlite3.connect("home/motionboard.db", autocommit=True)) as connection:
        return connection.execute(statement).fetchall()


def wait_until_idle():
    while execute_sql("SELECT id FROM jobs"):
        time.sleep(0.2)


def import_benchmarks():
    for scene_index, scene in enumerate(["hall", "yard"]):
        Path("recordings", scene).mkdir(parents=True)
        for index in range(8):
            frame_count = 121 if index == 2 else 46
            motion = synthetic.record("park", 2, 5 * frame_count, 10 * scene_index + index)
            motion = motion[:, ::5, [13, 1, 0, 19, 16]]
            np.save(f"recordings/{scene}/take_{index}.npy", np.round(motion * 512) / 512)
    Path("recordings/set.toml").write_text(DESCRIPTION)
    run_command("import", "custom", "recordings", "--name=sealed")
    run_command("import", "custom", "recordings", "--name=unsealed", "--no-sealed")
    archive.write_archive(Path("takes.npz"), "humaneva", test_frames=91, seed=1)
    takes = np.load("takes.npz", allow_pickle=True)["positions_3d"].item()
    takes = {
        subject: {"Walking 1": np.round(actions["Walking 1"][:91] * 512) / 512}
        for subject, actions in takes.items()
    }
    for subject in ("Validate/S2", "Validate/S3"):
        takes[subject]["Walking 1"] = takes[subject]["Walking 1"][:76]
    np.savez("takes.npz", positions_3d=takes)
    run_command("import", "humaneva", "takes.npz", "--name=stochastic")
    for name in ("sealed", "unsealed", "stochastic"):
        run_command("inputs", name, "-o", f"{name}.inputs.npz")


def create_predictions(benchmark, decay, frame_count=30, scale=1):
    """Return an .npz file in which the last observed velocity decays by `decay` per frame."""
    arrays = {}
    for scene, observed in np.load(f"{benchmark}.inputs.npz").items():
        if not scene.endswith(".ids"):
            last, previous = observed[..., -1:, :, :], observed[..., -2:-1, :, :]
            steps = (decay ** np.arange(1, frame_count + 1)).cumsum()[:, None, None]
            future = last + (last - previous) * steps
            if benchmark == "stochastic":
                factors = (np.arange(50) % 2)[:, None, None, None]
                future = last[:, None] + factors * (future - last)[:, None]
            arrays[scene] = (scale * future).astype(np.float16)
    np.savez(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def submit_file(client, account, benchmark, method, content, name="predictions.npz", **fields):
    path, files = f"/benchmarks/{benchmark}/submissions", {"files": (name, content)}
    data = {"method": method, **fields}
    return call_api(client, account, "POST", path, data=data, files=files)["id"]


def populate_site(client):
    """Create accounts, rules and finished submissions, and return a login cookie."""

    def call(*arguments, **body):
        return call_api(client, *arguments, json=body or None)

    def submit(account, method, decay, benchmark="sealed", frame_count=30, scale=1, **fields):
        content = create_predictions(benchmark, decay, frame_count, scale)
        return submit_file(client, account, benchmark, method, content, **fields)

    for name in ("leader", "member", "outsider", "suspended"):
        tokens[name] = call("admin", "POST", "/users", name=name, password=PASSWORD)["token"]
    call("admin", "PUT", "/users/suspended/suspended", on=True)
    tokens["second"] = call("leader", "POST", "/tokens", name="Second token")["token"]
    tokens["revoked"] = call("leader", "POST", "/tokens", name="Revoked token")["token"]
    call("leader", "DELETE", f"/tokens/{call('leader', 'GET', '/tokens')[-1]['id']}")
    rules = {"closes_at": "2900-01-01 00:00 UTC", "scores_in_total": 12, "team_size": 3}
    call("admin", "PATCH", "/benchmarks/sealed/rules", **rules, final_entries=2)
    call("admin", "PUT", "/benchmarks/sealed/access/leader")
    call("admin", "PUT", "/benchmarks/sealed/licence", text="Generated motion © nobody")
    call("admin", "POST", "/benchmarks/sealed/attempts", user="outsider", count=2)
    call("admin", "PUT", "/benchmarks/stochastic/access", motion_open=True, futures_open=True)
    team = call("leader", "POST", "/benchmarks/sealed/team", name="Équipe 1")
    call("member", "POST", f"/teams/{team['code']}")
    links = {"paper_url": "https://example.org/paper", "code_url": "https://example.org/code"}
    public_id = submit("leader", "Public", 0.9, description="Größe <b>&</b> 動き", **links)
    submit("member", "Private", 0.85, private="true")
    submit("outsider", "Anonymous", 0.8, anonymous="true")
    withdrawn_id = submit("outsider", "Withdrawn", 0.7, frame_count=15)
    hidden_id = submit("outsider", "Hidden", 0.6, frame_count=15)
    submit("outsider", "Refused", 0.9, frame_count=15, scale=1000)
    graph = onnx.parser.parse_model(GRAPH).SerializeToString()
    submit_file(client, "member", "sealed", "Checkpoint", graph, "model.onnx")
    submit("outsider", "Final", 0.9, "unsealed")
    submit("outsider", "Samples", 0.9, "stochastic", 60)
    settings = {"epochs": 2, "prior_epochs": 1, "windows_per_epoch": 8}
    call("admin", "POST", "/benchmarks/stochastic/runs", model="stars.small", settings=settings)
    wait_until_idle()
    call("leader", "POST", f"/submissions/{public_id}/choose")
    call("admin", "POST", f"/submissions/{public_id}/rescore")
    call("outsider", "POST", f"/submissions/{withdrawn_id}/withdraw")
    call("admin", "PUT", f"/submissions/{hidden_id}/hidden", reason="Duplicate")
    call("admin", "PATCH", "/benchmarks/unsealed/rules", closes_at="now")
    wait_until_idle()
    weights = send_request(client, "admin", "GET", "/runs/1/weights").content
    Path("stars.safetensors").write_bytes(weights)
    client.post("/login", data={"username": "leader", "password": PASSWORD})
    return client.cookies["motionboard_login"]


def start_pending_work(client):
    """Queue a submission and send half of an upload. Return both of their ids."""
    queued_id = submit_file(client, "member", "sealed", "Queued", create_predictions("sealed", 0.5))
    content = create_predictions("sealed", 0.4)
    file = {"name": "p.npz", "size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    body = {"method": "Resumed", "files": [file], "resume_key": "key"}
    upload_id = call_api(client, "leader", "POST", "/benchmarks/sealed/uploads", json=body)["id"]
    offset = len(content) // 2
    call_api(client, "leader", "PUT", f"/uploads/{upload_id}/files/0", content=content[:offset])
    Path("upload.remainder").write_bytes(content[offset:])
    return queued_id, upload_id, offset


def list_requests(client):
    """Yield (account, path) for each GET request whose response is recorded."""
    yield from ((account, "/me") for account in tokens)
    for path in ("/users", "/audit", "/runs", "/runs/1", "/runs/1/weights"):
        yield "admin", path
    for path in ("/tokens", "/submissions", "/benchmarks/sealed/finals", "/benchmarks/sealed/team"):
        yield "leader", path
    yield from ((account, "/benchmarks/sealed/inputs") for account in ("leader", "outsider"))
    yield from ((None, f"/benchmarks/{n}.private/leaderboard") for n in ("sealed", "unsealed"))
    for name in ("sealed", "unsealed", "stochastic"):
        yield from ((None, f"/benchmarks/{name}{path}") for path in ("", "/rules", "/leaderboard"))
        for query in ("futures=true", "split=train", "split=validation"):
            yield "admin", f"/benchmarks/{name}/inputs?{query}"
    for query in ("scene=hall&metric=gjpe&horizon_ms=600", "metric=ps_kld", "verified=true"):
        yield None, f"/benchmarks/sealed/leaderboard?{query}"
    for name in ("sealed", "sealed.private", "unsealed", "stochastic"):
        yield "admin", (path := f"/benchmarks/{name}/leaderboard")
        entries = call_api(client, "admin", "GET", path)["entries"]
        query = "&".join(f"id={entry['submission_id']}" for entry in entries[:6])
        yield "admin", f"/benchmarks/{name}/comparison?{query}"
        yield "admin", (path := f"/benchmarks/{name}/windows?{query}")
        scene = call_api(client, "admin", "GET", path)["scenes"][0]
        yield "admin", f"/benchmarks/{name}/windows/{scene['name']}/{scene['median']}?{query}"
    for (index,) in execute_sql("SELECT id FROM submissions"):
        yield None, f"/submissions/{index}"
        for suffix in ("", "?private=true", "/analysis", "/evaluations", "/errors"):
            yield "admin", f"/submissions/{index}{suffix}"
    for (index,) in execute_sql("SELECT id FROM evaluations"):
        yield "admin", f"/results/{index}"


def record_response(client, account, path):
    response = send_request(client, account, "GET", path)
    record = {"account": account, "path": path, "status_code": response.status_code}
    if not response.is_success:
        return record
    if response.headers["content-type"] == "application/json":
        return record | {"json": response.json()}
    if path.endswith("/weights"):
        return record | {"sha256": hashlib.sha256(response.content).hexdigest()}
    arrays = np.load(io.BytesIO(response.content)).items()
    return record | {"arrays": {k: hashlib.sha256(v.tobytes()).hexdigest() for k, v in arrays}}


def record_predictions():
    """Train Tandem, and store every 97th coordinate that each weights file predicts."""
    settings = "--epochs=2", "--set=windows_per_epoch=128"
    run_command("train", "tandem", "sealed", "-o", "tandem.safetensors", *settings)
    # One magnitude per matrix makes 2.5 MB compress to 0.1 MB. The header is not changed.
    content = bytearray(Path("tandem.safetensors").read_bytes())
    data_offset = 8 + int.from_bytes(content[:8], "little")
    for tensor in json.loads(content[8:data_offset]).values():
        if len(tensor.get("shape", ())) == 2 and tensor["dtype"] == "F32":
            start, end = tensor["data_offsets"]
            values = np.frombuffer(content, "<f4", (end - start) // 4, data_offset + start)
            values[:] = np.copysign(np.abs(values).mean(), values)
    Path("tandem.safetensors").write_bytes(content)
    for model, benchmark in (("tandem", "sealed"), ("stars", "stochastic")):
        run_command("predict", f"{model}.safetensors", f"{benchmark}.inputs.npz", "-o", "out.npz")
        arrays = {k: v.ravel()[::97] for k, v in np.load("out.npz").items() if v.dtype.kind == "f"}
        np.savez(f"{model}.expected.npz", **arrays)


def clear_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def generate_fixtures(output_path):
    os.environ |= {"MOTIONBOARD_HOME": "home", "ORT_DISABLE_TELEMETRY": "1"}
    import_benchmarks()
    output = run_command("user", "add", "admin", "--admin", "--password-stdin", text=PASSWORD)
    tokens["admin"] = output.split()[-1]
    with run_server() as client:
        cookie = populate_site(client)
    with run_server("--no-worker") as client:
        queued_id, upload_id, offset = start_pending_work(client)
        responses = [record_response(client, *request) for request in list_requests(client)]
    # A login lasts 30 days, and the fixture must last longer.
    execute_sql("UPDATE tokens SET expires_at = '2900' || substr(expires_at, 5)")
    # Free pages hold deleted rows, which name the worker's host.
    execute_sql("VACUUM")
    # The broker holds only notifications, which name the host too.
    shutil.copytree("home", "snapshot", ignore=shutil.ignore_patterns("broker.db*"))
    run_command("backup", "backup.zip")
    with run_server() as client:
        path, content = f"/uploads/{upload_id}", Path("upload.remainder").read_bytes()
        upload = call_api(client, "leader", "GET", path)
        call_api(client, "leader", "PUT", f"{path}/files/0?offset={offset}", content=content)
        resumed_id = call_api(client, "leader", "POST", f"{path}/complete")["id"]
        wait_until_idle()
        queued, resumed = (
            call_api(client, "leader", "GET", f"/submissions/{index}")
            for index in (queued_id, resumed_id)
        )
    record_predictions()
    expected = {"password": PASSWORD, "tokens": tokens, "cookie": cookie, "responses": responses}
    expected |= {"upload": upload, "queued": queued, "resumed": resumed}
    Path("expected.json").write_text(json.dumps(expected))
    with tarfile.open(output_path, "w:xz", preset=9) as output:
        output.add("snapshot", "home", filter=clear_owner)
        patterns = "backup.zip", "upload.*", "*.safetensors", "s*.inputs.npz", "*expected.*"
        for path in (path for pattern in patterns for path in sorted(Path().glob(pattern))):
            output.add(path, filter=clear_owner)


if __name__ == "__main__":
    output_path = Path(__file__).resolve().with_name("fixtures.tar.xz")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        generate_fixtures(output_path)
