"""Coverage-guided fuzzing with atheris. From tests/: `python -m fuzz TARGET FOLDER [-max_total_time=SECONDS]`.

FOLDER keeps the corpus, the shortest input for each fault in faults/, and in code/ what accepted inputs became.
`python -m fuzz compile FOLDER` gives that code to g++ and nvcc.
"""

import os
import random
import re
import signal
import sys
import tempfile
import traceback
from hashlib import sha1
from importlib import import_module
from pathlib import Path

PATIENCE = 20  # CPU seconds for one input


def give_up(number, frame):
    raise TimeoutError


def keep_fault(folder, data, problem):
    frames = traceback.extract_tb(problem.__traceback__)
    frame = next((each for each in reversed(frames) if "/kbuild/" in each.filename), frames[-1])
    words = "-".join(re.findall("[a-z]+", re.sub("`.*?`|%.*", "", str(problem)[:200]))[:6])
    path = folder / "faults" / f"{type(problem).__name__}-{Path(frame.filename).stem}-{frame.name}-{words}"
    if not path.exists() or len(data) < path.stat().st_size:
        path.write_bytes(data)
        path.with_name(f"{path.name}.log").write_text("".join(traceback.format_exception(problem)), errors="replace")
    if isinstance(problem, TimeoutError):
        os._exit(1)  # the compiler's thread cannot be stopped


def fuzz(name, folder, flags):
    import atheris

    # Tracing these too would make each run five times as long.
    for untraced in ("autodiff.differentiate", "targets.cpu.kernels", "targets.gpu.cuda", "targets.host.printer"):
        import_module(f"kbuild.compiler.{untraced}")
    with atheris.instrument_imports(include=["kbuild"]):
        from fuzz.targets import TARGETS, UserError, check_error

    target, scratch = TARGETS[name], Path(tempfile.mkdtemp(dir=folder))
    for each in ("corpus", "faults", "code"):
        (folder / each).mkdir(exist_ok=True)
    for data in map(str.encode, target.seeds()):
        (folder / "corpus" / sha1(data).hexdigest()).write_bytes(data)

    def mutate(data, most, seed):
        generator = random.Random(seed)
        if generator.random() < (0.02 if name in ("compiler", "function") else 0.3):
            return atheris.Mutate(data, most)
        return target.mutate(data.decode(errors="surrogateescape"), generator).encode(errors="surrogateescape")[:most]

    def run(data):
        signal.setitimer(signal.ITIMER_PROF, PATIENCE)
        try:
            try:
                code = target.run(data.decode(errors="surrogateescape"), scratch)
            except UserError as problem:
                check_error(problem)
                return
            for suffix, text in (code | {"input": data.decode(errors="replace")}).items() if code else ():
                (folder / "code" / f"{sha1(data).hexdigest()[:10]}.{suffix}").write_text(text, errors="replace")
        except Exception as problem:
            keep_fault(folder, data, problem)

    signal.signal(signal.SIGPROF, give_up)
    # The mutations are built for valid inputs, so they are not stacked as deep as libFuzzer would.
    usual = ["-max_len=6000", "-mutate_depth=1", "-print_final_stats=1", f"-artifact_prefix={folder}/faults/"]
    atheris.Setup([sys.argv[0], str(folder / "corpus"), *usual, *flags], run, custom_mutator=mutate)
    atheris.Fuzz()


def compile_sample(folder, count=50):
    from fuzz.compilers import complaints

    paths = sorted(path for path in (folder / "code").iterdir() if path.suffix != ".input")
    for path in random.sample(paths, min(int(count), len(paths))):
        print(complaints(path), end="", flush=True)


if __name__ == "__main__":
    os.environ["KBUILD_VERIFY_IR"] = "1"
    chosen, home, *rest = sys.argv[1:]
    Path(home).mkdir(parents=True, exist_ok=True)
    compile_sample(Path(home), *rest) if chosen == "compile" else fuzz(chosen, Path(home).absolute(), rest)
