import math

import pytest

from ramet.protocol.json_text import read_json, write_json


@pytest.mark.parametrize("beside", ["text", "\ud800", 2**70], ids=["usual", "surrogate", "large"])
def test_numbers_that_json_lacks_are_null(beside):
    assert read_json(write_json([beside, -math.inf, math.nan, b"[1]"])) == [beside, None, None, [1]]
