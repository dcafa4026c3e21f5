import re

import pytest


@pytest.mark.slow
def test_the_readme_example_learns(backend, request, capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (request.config.rootpath / "README.md").read_text(), re.DOTALL)
    exec(code.replace("architectures.torch", f"architectures.{backend}"), {})
    assert float(re.findall(r"accuracy: ([\d.]+);", capsys.readouterr().out)[-1]) > 0.5
