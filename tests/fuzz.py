"""The long fuzz: `python -m tests.fuzz [CASES]` tries that many fresh cases on each parser."""

import os
import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    os.environ["FUZZ_EXAMPLES"] = sys.argv[1] if sys.argv[1:] else "1000"
    sys.exit(pytest.main(["-q", "--tb=short", str(Path(__file__).with_name("unit") / "guard/test_fuzz.py")]))
