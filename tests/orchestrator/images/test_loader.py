import subprocess
import sys

import pytest

from tests.support.image_chats import make_chat_checkpoint

FIRST_IMAGE = """
import sys
from pathlib import Path
from PIL import Image
from xpuray.config.settings import parse_settings
from xpuray.images.loader import ImageLoader

folder = Path(sys.argv[1])
ImageLoader(parse_settings({"model": str(folder), "language_model_only": True}), folder)
assert "torch" not in sys.modules
loader = ImageLoader(parse_settings({"model": str(folder)}), folder)
before = set(sys.modules)
assert loader.load(Image.new("RGB", (64, 64)), 70, b"", False).num_tokens
late = [name for name in sys.modules.keys() - before if not name.startswith("PIL.")]
assert not late, late
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3.5", "gemma4"])
def test_the_first_image_imports_nothing_that_would_pause_other_streams(tmp_path, kind):
    make_chat_checkpoint(tmp_path, kind, weights=False)
    subprocess.run([sys.executable, "-c", FIRST_IMAGE, tmp_path], check=True, timeout=120)
