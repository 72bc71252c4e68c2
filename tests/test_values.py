import json
from dataclasses import dataclass

import numpy as np
import pytest

from bigfkc.errors import InputError, without_secrets
from bigfkc.storage.results.checkpoints import pack, unpack
from bigfkc.values import Value, flatten, rebuild, registered


@dataclass(frozen=True)
class Holder(Value, name="test-holder"):
    content: object


def test_a_value_comes_back_through_strict_json():
    value = Holder({"a/b": (np.arange(3), None, float("inf"), "text", Holder(np.float32(0.5)))})
    document, arrays = flatten(value)
    back = rebuild(json.loads(json.dumps(document, allow_nan=False)), arrays).content["a/b"]
    assert back[0].tolist() == [0, 1, 2]
    assert back[1:] == (None, float("inf"), "text", Holder(0.5))


def test_two_types_cannot_share_a_name_but_one_may_be_defined_again():
    def define(name, module):
        return type(name, (Value,), {"__module__": module}, name="test-twice")

    define("Mine", "lab.models")
    for name, module in [("Other", "lab.models"), ("Mine", "another.package")]:
        with pytest.raises(TypeError, match="both be stored as 'test-twice'"):
            define(name, module)
    for module in ("lab.models", "__main__", "__main__"):
        assert define("Mine", module) is registered("test-twice")


def test_a_store_cannot_name_something_to_import():
    with pytest.raises(InputError, match="not known"):
        rebuild({"type": "os.system", "fields": {}}, {})


def test_no_damage_to_a_packed_value_passes_for_another_value():
    content = pack((np.arange(20), "text"))
    for at in range(len(content)):
        for damaged in (content[:at], content[:at] + bytes([content[at] ^ 0x41]) + content[at + 1 :]):
            back = unpack(damaged)
            assert back is None or (back[0].tolist(), back[1]) == (list(range(20)), "text")


def test_urls_lose_their_secrets():
    text = "at s3://key:se/cret@bucket/a and https://host/b?sig=token end"
    assert without_secrets(text) == "at s3://bucket/a and https://host/b end"
