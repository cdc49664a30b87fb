import re

import pytest

from tests.support import RELU, build
from trtserve import BuilderConfig, InputError
from trtserve.core.config import given_options
from trtserve.core.option_names import as_flag, as_keyword, using_spelling


@pytest.mark.parametrize("options", [{"backend": "gpu"}, {"max_batch": 0}, {"shapes": "a:1", "opt_shapes": "a:1"}])
def test_faulty_configuration(options):
    with pytest.raises(InputError):
        BuilderConfig(**options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"timing_only": True}, "timing_only=True would have no effect without int8=True"),
        ({"max_error": 0}, "`max_error` would have no effect without int8=True or fp16=True"),
        ({"int8": True, "timing_only": True, "calib": "data"}, "cannot go with `calib`"),
        ({"fp16": True, "max_error": 0.1}, "give calib=DATA or eval=DATA"),
        ({"opt_level": 9}, "`opt_level` must be"),
        ({"workspace": 0}, "`workspace` must be"),
        ({"allow_gpu_fallback": True}, "allow_gpu_fallback=True would have no effect without `dla_core`"),
        ({"min_shapes": "z:1"}, "`min_shapes` names 'z'"),
        ({"max_batch": 2, "max_shapes": "x:4x4"}, "max_batch=2 disagrees"),
    ],
)
def test_errors_name_python_keywords(options, words):
    with pytest.raises(InputError, match=re.escape(words)):
        build(RELU, **options)


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        (as_flag, "--fp16 and --no-tf32 and --opt-level and --no-source"),
        (as_keyword, "fp16=True and tf32=False and `opt_level` and keep_source=False"),
    ],
)
def test_given_flags_lists_only_options_that_ask_for_something(spelling, expected):
    config = BuilderConfig(fp16=True, tf32=False, opt_level=0, keep_source=False, dla_core=-1, int8=None)
    with using_spelling(spelling):
        assert (
            given_options(config, "fp16", "int8", "tf32", "opt_level", "dla_core", "device", "keep_source") == expected
        )
