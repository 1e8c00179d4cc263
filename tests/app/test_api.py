"""The REST API, against a real server and worker on each database."""

import hashlib
import io
import socket

import numpy as np
import pytest

from motionboard.store.accounts import users
from motionboard.store.challenges import data_access
from tests.support.predictions import (
    encode_npy,
    encode_npz,
    predict_damped,
    predict_each_scene,
    score_predictions,
    shuffle_rows,
)
from tests.support.servers import create_empty_board


@pytest.fixture(scope="module")
def shared_board(server, synthetic_benchmark):
    """A board for the tests whose uploads are rejected, and so leave it empty."""
    return create_empty_board(server, synthetic_benchmark)


def test_server_scores_match_local_scores_and_have_provenance(server, board, owner):
    predictions = predict_each_scene(board, lambda scene: shuffle_rows(predict_damped(scene)))
    content = encode_npz(predictions)
    response = owner.post_predictions(
        board, content, description="One\r\nTwo", code_url="https://example.org"
    )
    assert response.status_code == 202
    report = server.visitor.http.get(response.headers["location"], params={"wait": 30}).json()
    local_result = score_predictions(board, predictions)
    assert (report["status"], report["error"], report["verified"]) == ("done", None, False)
    assert report["scores"] == [
        item | {"value": pytest.approx(item["value"])} for item in local_result.scores
    ]
    assert report["notes"] == local_result.notes != []
    assert (report["description"], report["data_label"]) == ("One\nTwo", "Host's own data")
    assert report["provenance"]["file_hash"] == hashlib.sha256(content).hexdigest()
    assert report["provenance"]["data_hash"] == board.data_hash
    assert report["created_at"].endswith("Z")


def test_upload_accepts_multiple_files_with_special_characters_in_names(board, owner):
    files = [
        ("files", (f'../é;"{name}.npy', encode_npy(array)))
        for name, array in predict_each_scene(board, predict_damped).items()
    ]
    files.append(("files", ("._park.npy", b"metadata")))
    path = f"/benchmarks/{board.name}/submissions"
    submission = owner.call_api("POST", path, data={"method": "M"}, files=files).json()
    assert len(owner.get_report(submission["id"], wait=30)["scores"]) == 246


def test_invalid_header_is_rejected_before_queueing(server, shared_board, owner):
    response = owner.post_predictions(
        shared_board, {"park": predict_damped(shared_board.scenes["park"])[1:]}
    )
    assert response.status_code == 422
    assert "number of windows" in response.json()["detail"]
    assert owner.call_api("GET", "/submissions").json() == []
    assert not list(server.home.glob("incoming/*"))


def test_invalid_data_fails_with_error_and_no_scores(server, board, owner):
    report = owner.submit_predictions(board, predict_each_scene(board, lambda scene: scene.future))
    assert (report["status"], report["scores"]) == ("failed", [])
    assert "ground truth itself" in report["error"]
    assert owner.get_ranking(board) == []
    assert server.visitor.call_api("GET", f"/submissions/{report['id']}").status_code == 404


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"method": " \u200b "}, "method: must not be blank"),
        ({"method": "a\0b"}, "control characters"),
        ({"method": "m" * 101}, "at most 100"),
        ({"paper_url": "javascript:alert(1)"}, "paper_url: must be a link"),
        ({"code_url": "http://[bad"}, "code_url"),
        ({"privat": "true"}, "privat"),
        ({"files": "park.npy"}, "files=@PATH"),
    ],
)
def test_invalid_field_is_named_in_error(shared_board, owner, fields, expected_message):
    response = owner.post_predictions(
        shared_board, {"park": predict_damped(shared_board.scenes["park"])}, **fields
    )
    assert response.status_code == 422
    assert expected_message in response.json()["detail"]


@pytest.mark.parametrize(
    ("content_type", "body", "expected_message"),
    [
        ("application/json", b"{}", "multipart/form-data"),
        ("multipart/form-data; boundary=b", b"--b\r\nbad header\r\n", "malformed"),
        ("multipart/form-data; boundary=b", b"--b\r\nX: y\r\n\r\ncut", "ended early"),
        (
            "multipart/form-data; boundary=b",
            b"--b\r\ncontent-disposition: form-data; name=method\r\n\r\nM\r\n--b--\r\n",
            "No file",
        ),
    ],
)
def test_malformed_body_is_explained_in_error(
    shared_board, owner, content_type, body, expected_message
):
    path = f"/benchmarks/{shared_board.name}/submissions"
    response = owner.call_api("POST", path, content=body, headers={"Content-Type": content_type})
    assert (response.status_code, expected_message in response.json()["detail"]) == (422, True)


@pytest.mark.parametrize(
    ("authorised", "length", "status"), [(False, 10**7, 401), (True, 10**10, 413)]
)
def test_upload_is_rejected_before_body_is_sent(
    server, shared_board, owner, authorised, length, status
):
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as connection:
        connection.sendall(
            f"POST /api/v1/benchmarks/{shared_board.name}/submissions HTTP/1.1\r\nHost: here\r\n"
            f"Authorization: Bearer {owner.token if authorised else 'wrong'}\r\n"
            "Content-Type: multipart/form-data; boundary=b\r\n"
            f"Content-Length: {length}\r\n\r\n".encode()
        )
        assert connection.recv(100).startswith(f"HTTP/1.1 {status}".encode())


def test_size_limit_applies_to_chunked_body(server, shared_board, owner):
    def generate_body():
        yield b'--b\r\nContent-Disposition: form-data; name="files"; filename="a.npy"\r\n\r\n'
        for _ in range(shared_board.size_limit // 2**20 + 2):
            yield bytes(2**20)

    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    response = owner.call_api(
        "POST",
        f"/benchmarks/{shared_board.name}/submissions",
        content=generate_body(),
        headers=headers,
    )
    assert (response.status_code, "the limit for" in response.json()["detail"]) == (413, True)
    assert not list(server.home.glob("incoming/*"))
    assert owner.call_api("POST", "/tokens", content=bytes(10**6)).status_code == 413


def test_private_submission_can_be_published_edited_and_withdrawn(server, board, owner, admin):
    other_user = server.create_account()
    submission_id = owner.submit_predictions(board, private="true")["id"]
    path = f"/submissions/{submission_id}"

    def get_visibility():
        statuses = {
            response.status_code
            for viewer in (server.visitor, other_user)
            for response in (viewer.call_api("GET", path), viewer.http.get(path))
        }
        return statuses, server.visitor.get_ranking(board)

    assert get_visibility() == ({404}, [])
    assert admin.get_report(submission_id)["visibility"] == "private"
    assert other_user.call_api("POST", f"{path}/publish").status_code == 404
    assert admin.call_api("POST", f"{path}/publish").status_code == 403
    owner.call_api("POST", f"{path}/publish")
    assert get_visibility() == ({200}, [(1, "Method")])

    assert other_user.call_api("PATCH", path, json={"description": "x"}).status_code == 403
    assert other_user.call_api("POST", f"{path}/withdraw").status_code == 403
    assert owner.call_api("PATCH", path, json={"method": "Other"}).status_code == 422
    assert "Content-Type" in owner.call_api("PATCH", path, content=b"{}").json()["detail"]
    owner.call_api("PATCH", path, json={"paper_url": "https://example.org/p"})
    assert (
        server.visitor.get_leaderboard(board)["entries"][0]["paper_url"] == "https://example.org/p"
    )

    assert owner.call_api("POST", f"{path}/cancel").status_code == 409
    owner.call_api("POST", f"{path}/withdraw")
    assert get_visibility() == ({404}, [])


def test_downloads_follow_access_rules(server, board, owner, admin):
    base = f"/benchmarks/{board.name}"
    errors = f"/submissions/{owner.submit_predictions(board)['id']}/errors"
    motion = [f"{base}/inputs", f"{base}/inputs?split=train", f"{base}/sample"]
    futures = [f"{base}/inputs?futures=true", f"{base}/ground-truth", errors]

    def get_statuses(viewer):
        return [
            {viewer.call_api("GET", path).status_code for path in paths}
            for paths in (motion, futures)
        ]

    assert get_statuses(server.visitor) == [{401}, {401}]
    assert get_statuses(owner) == [{403}, {403}]
    assert "ask host@example.org" in owner.call_api("GET", motion[0]).json()["detail"]
    assert "mailto:host@example.org" in owner.http.get(f"{base}/data").text
    assert get_statuses(admin) == [{200}, {200}]
    assert owner.call_api("PUT", f"{base}/access/{owner.name}").status_code == 403
    admin.call_api("PUT", f"{base}/access/{owner.name}")
    assert get_statuses(owner) == [{200}, {403}]
    assert owner.call_api("GET", motion[0]).content == board.get_download_path().read_bytes()
    admin.call_api("PUT", f"{base}/access", json={"motion_open": False, "futures_open": True})
    assert (get_statuses(owner), get_statuses(server.visitor)) == ([{200}, {200}], [{401}, {401}])
    admin.call_api("DELETE", f"{base}/access/{owner.name}")
    assert get_statuses(owner) == [{403}, {403}]
    admin.call_api("PUT", f"{base}/access", json={"motion_open": True, "futures_open": False})
    assert get_statuses(server.visitor) == [{200}, {403}]


def test_access_grant_applies_to_one_benchmark_only(server, board, synthetic_benchmark, owner):
    data_access.set_motion_grant(
        server.site, users.get_user(server.site, owner.name), board, True, actor=None
    )
    other_board = server.add_benchmark(synthetic_benchmark)
    assert owner.call_api("GET", f"/benchmarks/{other_board.name}/inputs").status_code == 403


def test_window_errors_are_stored(board, admin):
    submission_id = admin.submit_predictions(board)["id"]
    stored = np.load(
        io.BytesIO(admin.call_api("GET", f"/submissions/{submission_id}/errors").content)
    )
    result = score_predictions(board, predict_each_scene(board, predict_damped))
    for key, expected in result.window_errors.items():
        np.testing.assert_allclose(stored[key], expected)
    assert list(stored["park.ids"]) == board.scenes["park"].ids


@pytest.mark.parametrize(
    "path",
    [
        "/submissions/99999999999999999999",
        "/submissions/0",
        "/benchmarks/%00",
        "/benchmarks/%2E%2E%5C",
        "/x",
    ],
)
def test_unknown_path_returns_404(server, path):
    assert server.visitor.call_api("GET", path).json()["detail"]
    assert {server.visitor.http.get(p).status_code for p in (path, f"/api/v1{path}")} == {404}
