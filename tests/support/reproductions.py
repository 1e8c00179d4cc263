"""Submits source code for reproduction, to a site whose jobs the test runs itself."""

import io
import zipfile

import pytest

from motionboard.evaluator.formats.code_package import ENTRY_FILE
from motionboard.store.accounts import users
from motionboard.store.challenges.data_access import set_open_access
from tests.support.in_process_site import get_account_user


@pytest.fixture
def training_board(site, tiny_benchmark):
    benchmark = site.add_benchmark(tiny_benchmark)
    admin = get_account_user(site, site.create_account(admin=True))
    set_open_access(site.site, benchmark, motion=True, actor=admin)
    return benchmark


def create_entrant(site):
    account = site.create_account()
    users.set_code_permission(site.site, get_account_user(site, account), True, actor=None)
    return account


def post_source(account, benchmark, entry="pass\n", files=(), **fields):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for path, text in {ENTRY_FILE: entry, **dict(files)}.items():
            archive.writestr(path, text)
    return account.call_api(
        "POST",
        f"/benchmarks/{benchmark.name}/submissions",
        data={"method": "Trained", "reproduce": "true", **fields},
        files={"files": ("source.zip", stream.getvalue())},
    )


def submit_source(*arguments, **fields):
    response = post_source(*arguments, **fields)
    assert response.status_code == 202, response.text
    return response.json()
