"""The log of a sandboxed child's output."""

import os

from motionboard.worker.sandbox import launcher


def test_log_removes_a_path_prefix_that_spans_two_reads(monkeypatch):
    monkeypatch.setattr(launcher, "_READ_BYTES", 3)
    read_descriptor, write_descriptor = os.pipe()
    log = launcher.OutputLog(read_descriptor)
    log.hidden_prefixes = [b"/srv/site-packages/", b"/tmp/package/"]
    os.write(write_descriptor, b"3/10 /srv/site-packages/torch/nn.py /tmp/package/a.py /tmp")
    os.close(write_descriptor)
    log.wait_until_closed()
    assert log.get_tail() == "3/10 torch/nn.py a.py /tmp"
