"""Corrupt a file by replacing it, since test benchmarks share their files through hard links."""


def replace_content(path, content):
    path.unlink(missing_ok=True)
    path.write_bytes(content)


def zero_block(path):
    content = bytearray(path.read_bytes())
    start = len(content) // 2
    content[start : start + 256] = bytes(256)
    replace_content(path, content)


def truncate_file(path):
    replace_content(path, path.read_bytes()[:200])
