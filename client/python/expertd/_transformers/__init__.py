"""The parts of `from_pretrained`. Only they and remote_model.py import transformers."""

import transformers
from packaging.version import Version

# Earlier versions misread some published configs, such as MiniMax-M2's, without an error.
if Version(transformers.__version__).release < (5, 27):
    raise ImportError(
        f"expertd.from_pretrained needs transformers 5.27 or later, not {transformers.__version__}"
    )
