"""Which files and variables can decide a function's values, told by their names."""

import os
import re

from ..results.layout import SHARD_NAME, WORK_NAME

_SYSTEM_FILE = (
    r"\A/(proc|sys|etc|dev(?!/shm)|(var/)?run(?!/media)|lib\w*|s?bin|usr/(s?bin|share|(local/)?lib\w*)(?!/.*-packages/))/"
    r"|\.(dist|egg)-info/"
)
_CREDENTIALS = (
    r"/\.(aws|azure|docker|gnupg|kube|ssh|config/gcloud)/|\.(pem|key|crt|p12)\Z|/\.?(netrc|pgpass|stored_tokens)\Z"
    r"|/\.?(([\w-]+[_.-])?(api[_-]?keys?|credentials|service[_-]account)|secrets?|password|((hf|api|access|auth)[_-])?token)"
    r"(\.(txt|json|toml|ya?ml))?\Z"
)
_OURS = rf"/{SHARD_NAME.pattern}\Z|/{WORK_NAME}/|/converted/[0-9a-f]{{32}}/"
_IRRELEVANT_FILE = re.compile(f"{_SYSTEM_FILE}|{_CREDENTIALS}|{_OURS}", re.IGNORECASE)

CODE_SUFFIXES = (".py", ".pyc", ".pyi", ".so", ".ipynb")
MODEL_DESCRIPTIONS = ("config.json", "modules.json")
"""The endings of names that mark a model's folder."""
_READ_BY_COMPILED_CODE = re.compile(
    r".*\.(safetensors|onnx|onnx_data|gguf|model|spm|ftz|h5|tflite)|model\.bin|tokenizer\.json|vocab\w*\.\w+|merges\.txt"
)

_OF_THE_RUN = re.compile(
    r"(CUDA|NVIDIA|NCCL|HIP|ROCR|SLURMD?|PBS|LSB|SGE|OMPI|PMIX?|TORCHELASTIC|MASTER|KUBERNETES|RAY|MAPPER|SSH|XDG"
    r"|CONDA|PYTEST|JE_ARROW)_.*|PYTHON.*|.*_PROXY|.*_(NUM|MAX|MAXIMUM)_THREADS|(LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)"
    r"|TMPDIR|TMP|TEMP|HOME|PATH|PWD|OLDPWD|USER|LOGNAME|HOSTNAME|SHELL|SHLVL|TERM|COLUMNS|LINES|DISPLAY|JOB_ID|_"
    r"|LD_LIBRARY_PATH|VIRTUAL_ENV|TOKENIZERS_PARALLELISM|ARROW_DEFAULT_MEMORY_POOL|LOG_?LEVEL",
    re.IGNORECASE,
)


def is_irrelevant(absolute_path: str) -> bool:
    """A system file, a credential, or one of ours that never changes."""
    return _IRRELEVANT_FILE.search(absolute_path) is not None


def model_files(folder: str) -> list[str]:
    """Weights and vocabularies, which are opened where no audit hook sees it."""
    try:
        names = sorted(filter(_READ_BY_COMPILED_CODE.fullmatch, os.listdir(folder or ".")))
    except OSError:
        return []
    return [os.path.join(folder, name) for name in names]


def describes_the_run(variable: str) -> bool:
    return _OF_THE_RUN.fullmatch(variable) is not None
