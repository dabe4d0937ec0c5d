"""Users' names and strings stay text, through C++, ninja, Python and torch's schemas."""

import json
import zipfile

import torch
from project.scratch import CPU_ONLY, value_of

NAMES = ["new", "errno", "NULL", "lambda", "lambda_", "None", "NoneType", "self", "_self", "_cls", "kb", "größe"]
TEXT = '"a $b ${c} `d` ??/ %s \\\\ é"\n+ \'*/'


def test_keywords_macros_and_quotes(empty):
    source = f"""
        struct __file__ {{ {" ".join(f"float {name};" for name in NAMES)} }}
        /// \"\"\" \\ ??/ {{x}}
        [CUDAKernel] void sum({"".join(f"int {name}, " for name in NAMES)} __file__ s, TensorView<float> y)
        {{ y[0] = {" + ".join(f"{name} + s.{name}" for name in NAMES)}; }}
        {" ".join(f"[CUDAKernel] void {name}(TensorView<float> y) {{ y[0] = 7; }}" for name in NAMES)}"""
    manifest = f"""
        optimise = false
        [modules.int]
        sources = ["*.slang"]
        defines = {{ class = {json.dumps(TEXT)} }}
        entry-points.delete = {{ kernel = "sum", threads = "new", outputs = {{ y = ["errno"] }} }}"""
    project = empty.write(
        {"kbuild.toml": CPU_ONLY.replace("my-kernels", "template") + manifest, "a \"$b'\n.slang": source}
    )
    project.build()
    module = project.import_wheel("template", "int")
    assert module.__file__.endswith("int.py") and module.defines == {"class": TEXT}
    assert [value_of(getattr(module, name)) for name in NAMES] == [7] * len(NAMES)
    assert torch.ops.template.delete(*[1] * len(NAMES), [2.0] * len(NAMES)).item() == 3 * len(NAMES)
    with zipfile.ZipFile(project.wheel) as wheel:
        compile(wheel.read("template/int.pyi"), "stub", "exec")
