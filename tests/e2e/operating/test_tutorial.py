"""docs/tutorial.md as it is typed, with the output that it and the README show."""

import re

import pytest

from tests.e2e import guide
from tests.lab.cluster import Lab
from tests.lab.host import capture

PAGE = "docs/tutorial.md"


def pattern(line):
    """Any spacing does, and any time of day. `…` stands for any text."""
    text = re.sub(r"\d\d:\d\d:\d\d", "…", line)
    return ".*".join(r"\s+".join(map(re.escape, part.split())) for part in text.split("…"))


def assert_shown(excerpt, output):
    missing = [line for line in excerpt.splitlines() if not re.search(pattern(line), output)]
    assert not missing, output


@pytest.fixture
def no_lab_left():
    yield
    Lab.down()


@pytest.mark.telling
def test_the_tutorial_goes_from_nothing_to_an_upgrade_and_back(no_lab_left, tmp_path):
    typed, exports, outputs = guide.blocks(PAGE, "sh"), [], []
    for block in guide.blocks(PAGE):
        if block not in typed:
            assert_shown(block, outputs[-1])
            continue
        script = "\n".join([f"cd {guide.ROOT}; exec 2>&1", *exports, block.replace("/tmp/", f"{tmp_path}/")])
        done = capture(["bash", "-ec", script], [block], check=False, timeout=900)
        print(f"$ {block}{done.stdout}")
        assert done.returncode == ("# exits 1" in block), done.stdout
        exports += re.findall(r"^export .*", block, re.MULTILINE)
        outputs.append(done.stdout)

    nodes = [re.findall(r"^w\d +Ready .* (v[\d.]+)", each, re.MULTILINE) for each in outputs]
    assert list(filter(None, nodes)) == [["v1.34.0"] * 2, ["v1.34.3"] * 2, ["v1.34.0"] * 2]
    for excerpt in guide.blocks("README.md", "text"):
        assert_shown(excerpt, "".join(outputs))
