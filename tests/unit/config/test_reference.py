import re
from pathlib import Path

from esfusion.config.profile import SETTINGS
from esfusion.config.settings import KEYS
from esfusion.fusion import combine, normalize
from esfusion.fusion.register import _BUILT_IN

DOCS = Path(__file__).parents[3] / "docs"


def test_the_reference_lists_every_key_and_no_other():
    listed = re.findall(r"^\| `(\w+)` \|", (DOCS / "configuration.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted([*KEYS, *SETTINGS])


def test_every_method_and_normalizer_is_explained():
    text = (DOCS / "fusion.md").read_text()
    names = _BUILT_IN & {*combine.COMBINERS, *normalize.NORMALIZERS}
    assert [name for name in names if f"`{name}`" not in text] == []
