import importlib.util
import itertools
import sys
import textwrap

import hypothesis
import pytest

_module_indices = itertools.count()

hypothesis.settings.register_profile("reproducible", derandomize=True, database=None, deadline=None, max_examples=30)
hypothesis.settings.load_profile("reproducible")


@pytest.fixture(autouse=True, scope="session")
def _isolate_disk_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SITEGRAPH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def module_from(tmp_path):
    """Imports source text from a real file, as the walker needs one."""

    def import_source(text):
        path = tmp_path / f"written_{next(_module_indices)}.py"
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return import_source
