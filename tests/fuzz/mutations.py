"""Changes that mostly leave an input well formed, so that it gets past the parser and often past the checker."""

import re
from functools import cache

from fuzz import seeds

_words = str.split
SCALARS = _words("bool int uint float double half BFloat16 int8_t uint8_t int16_t uint16_t int64_t uint64_t")
NUMBERS = _words(
    "0 1 2 3 -1 5 31 32 33 64 65 255 1000 65536 2147483647 2147483648 -2147483648 4294967295u "
    "9223372036854775807ll 0xffffffffffffffffull 0.0 -0.0 0.5 1e38 1e-45 1e309L 1.0h (0.0/0.0) (1.0/0.0) true "
    "false 'a' {} nullptr none"
)
AWKWARD_NAMES = _words(
    "new delete template asm errno linux NULL EOF M_PI lambda def None self cls kb slang std main thread "
    "launch fault arguments first last threadIdx _ __ _0 __x t1 kernels defines variant fwd bwd count index "
    "größe 尺寸 ﬁ shape block _self _cls _torch __debug__ __class__ input Array View Thread data operator_ sinf"
)
OPERATORS = [
    each.split() for each in ("+ - * / % & | ^ << >>", "< > <= >= == !=", "&& || ,", "= += -= *= /= %= |= <<=")
]
ATTRIBUTES = _words(
    "[Differentiable] [ForceInline] [noinline] [PreferCheckpoint] [PreferRecompute] [CudaDeviceExport] "
    "[CUDAKernel] [AutoPyBindCUDA] [TorchEntryPoint] [TreatAsDifferentiable] [mutating] [ForceUnroll] "
    '[MaxIters(2)] [loop] [PyExport("P")] no_diff const static groupshared inout out uniform'
)
AROUND_STATEMENTS = [
    "if (cudaThreadIdx().x > 1) { @ }",
    "if (cudaThreadIdx().x > 1) { @ return; }",
    "if (false) { @ }",
    "[MaxIters(3)] for (uint q = 0; q < cudaBlockDim().x; q++) { @ }",
    "[MaxIters(3)] for (int q = 5; q > 0; q -= 2) { if (q == cudaThreadIdx().x) continue; @ }",
    "[ForceUnroll] for (int q = 0; q < 2; q++) { @ }",
    "[MaxIters(2)] do { @ if (cudaBlockIdx().y == 0) break; } while (cudaBlockIdx().z > 0);",
    "[MaxIters(2)] while (true) { @ }",
    "switch (cudaThreadIdx().x) { case 1: @ case 2: break; default: { @ } }",
    "__target_switch { case cuda: { @ } default: { @ } }",
    "$for (q in Range(2)) { @ }",
    "@ GroupMemoryBarrierWithGroupSync();",
    "if (WaveActiveAnyTrue(cudaThreadIdx().x == 3)) { @ }",
    "{ @ } { @ }",
    "defer { @ }",
    "{ let q = () => { @ }; q(); }",
]
AROUND_VALUES = [
    *("-@", "!@", "~@", "@++", "(*&@)", "@[0]", "@.x", "@.xx.y", "(no_diff @)", "detach(@)", "sizeof(@)", "TYPE(@)"),
    *("(@ OPERATOR NUMBER)", "(NUMBER OPERATOR @)", "(@ OPERATOR NAME)", "(NAME > 0 ? @ : NAME)", "(@ = NAME)"),
    *("FUNCTION(@)", "FUNCTION(@)", "FUNCTION(@, NAME)", "FUNCTION(@, NUMBER)", "FUNCTION(NAME, @, @)"),
    *("bit_cast<TYPE>(@)", "reinterpret<TYPE>(@)", "makeTuple(@, NAME)._0", "diffPair(@).p", "(*(TYPE*)&@)"),
    *("(() => @)()", "((TYPE q) => q OPERATOR @)(NAME)", "Optional<TYPE>(@).value", "CoopVec<TYPE, 4>(@)[1]"),
]
VALUES = [
    *(
        '""',
        '" "',
        '"a b"',
        '"\\n"',
        '"\\u0000"',
        '"\\""',
        '"$x"',
        '"é"',
        '"."',
        '".."',
        '"/"',
        '"*"',
        '"["',
        '"class"',
    ),
    *('"a\\nb: c"', '"k.slang"', '"../*"', f'"{"a" * 300}"', '"1!2.0+a"', '"a>=1;b"', '"9.0+PTX"', '"float16"', '"~"'),
    *("0", "-1", "1025", "9223372036854775807", "1" + "0" * 30, "1.5", "inf", "true", "1979-05-27", "07:32:00"),
    *("[]", "[[]]", "[1, 2]", '["x", "x"]', "[{}]", "{}", "{ a = 1 }", '{ file = "x" }', '{ "" = "" }', "'''\n'''"),
]
TERMS = _words(
    "x y z n by flag big mode s s.t s.v s.v.x s.list s.list[n] x.shape y.shape x.shape[0] x.shape[-1] "
    "x.shape[n] x.ndim x.numel() z.numel() block.x grid.y TILE NAME 0 1 -1 2 63 1e308 0.5 9223372036854775807 "
    "True None 'a' () ... é"
)
FORMS = [
    *(f"(@ {operator} @)" for operator in _words("+ - * / // % ** << < == != >= and or in is")),
    *("-@", "(not @)", "+@", "(@ if @ else @)", "(@ < @ <= @)", "(@, @)", "[@]", "@[@]", "@[@:]", "@.x", "@(@)"),
    *("ceildiv(@, @)", "min(@, @)", "max(@, @, @)", "int(@)", "float(@)", "max(*@)", "(lambda: @)", "f'{@}'"),
]

_TYPE = re.compile(rf"({'|'.join(SCALARS)})([1-4](x[1-4])?)?")
_NAME = re.compile(r"[a-z_]\w*")
_KEYWORDS = {
    *_words("if else for while do switch case default break continue return struct void let var const static define"),
    *_words("in out inout this get set property extension interface enum no_diff groupshared typealias put"),
}
_STATEMENT = re.compile(r"(?<=[;{}])\s*[^;{}#]+;|(?<=[;{}])\s*(?:\[.*\] )?(?:for|if|while) \([^{}\n]*\)\s*\{[^{}]*\}")


@cache
def _library_functions():
    from kbuild.compiler.check.built_ins.intrinsics import names

    text = "".join(path.read_text() for path in sorted((seeds.CHECKOUT / "kbuild/compiler/stdlib").glob("*.slang")))
    return sorted({*names(), *re.findall(r"^\S[^(\n]*? (\w+)[<(]", text, re.MULTILINE)})


def _any_type(random):
    shape = random.choice(["@", "@", "@", "@", "@1", "@2", "@3", "@4", "@2x2", "@3x2", "vector<@, 5>", "@[2]", "@*"])
    shape = random.choice([shape] * 10 + ["CoopVec<@, 3>", f"Optional<{shape}>"])
    return shape.replace("@", random.choice(SCALARS))


def _is_variable(word):
    return _NAME.fullmatch(word) and word not in _KEYWORDS and not _TYPE.fullmatch(word)


def _variables(words):
    pairs = zip(["", *words], words, [*words[1:], ""], strict=False)
    return [
        at for at, (before, word, after) in enumerate(pairs) if _is_variable(word) and before != "." and after != "("
    ]


def _change_tokens(text, random):
    tokens = seeds.TOKEN.findall(text) or [""]
    words = [token.strip() for token in tokens]
    variables = _variables(words) or [0]

    def pick(fits):
        return random.choice([at for at, word in enumerate(words) if fits(word)] or [0])

    def put(at, word):
        tokens[at] = f"{tokens[at].removesuffix(words[at])} {word}"

    def near(at):
        return words[random.choice([each for each in variables if each <= at][-12:] or variables)]

    def fill(hole):
        choices = {"OPERATOR": OPERATORS[0] + OPERATORS[1], "NUMBER": NUMBERS, "FUNCTION": _library_functions()}
        return near(at) if hole[0] == "NAME" else random.choice(choices.get(hole[0]) or [_any_type(random)])

    match random.choice(_words("number type scalar operator variable rename function around around attribute token")):
        case "number":
            put(pick(lambda word: word[:1].isdigit()), random.choice(NUMBERS))
        case "type":
            put(pick(_TYPE.fullmatch), _any_type(random))
        case "scalar":
            old, new = random.choice(["float", "double", "int", "uint"]), random.choice(SCALARS)
            return re.sub(rf"\b{old}(?=[1-4]?(x[1-4])?\b)", new, text)
        case "operator":
            group = random.choice(OPERATORS)
            put(pick(group.__contains__), random.choice(group))
        case "variable":
            put(at := random.choice(variables), near(at))
        case "rename":
            old = words[pick(lambda word: _is_variable(word.lower()))]
            return re.sub(rf"\b{re.escape(old)}\b", random.choice(AWKWARD_NAMES), text)
        case "function":
            put(pick(_library_functions().__contains__), random.choice(_library_functions()))
        case "around":
            used = [at for at in variables if not words[at - 1].isidentifier() and words[at + 1 : at + 2] != ["["]]
            at = random.choice(used or variables)
            put(at, re.sub("[A-Z]{4,}", fill, random.choice(AROUND_VALUES)).replace("@", words[at]))
        case "attribute":
            at = pick(lambda word: _TYPE.fullmatch(word) or word in ("for", "void", "struct", "interface"))
            put(at, f"{random.choice(ATTRIBUTES)} {words[at]}")
        case _:
            other = random.choice(seeds.TOKEN.findall(random.choice(seeds.sources() + seeds.faulty_sources())))
            at = random.randrange(len(tokens))
            tokens[at : at + 1] = random.choice([[], [tokens[at], f" {other}"], [f" {other}"]])
    return "".join(tokens)


def _change_statements(text, random):
    statements = list(_STATEMENT.finditer(text))
    if not statements:
        return text
    chosen = random.choice(statements)
    before, own, after = text[: chosen.start()], chosen[0], text[chosen.end() :]
    match random.choice(["drop", "copy", "around", "around", "splice", "splice", "differentiable"]):
        case "drop":
            return before + after
        case "copy":
            return before + own + random.choice(statements)[0] + after
        case "around":
            return before + random.choice(AROUND_STATEMENTS).replace("@", own) + after
        case "splice":
            foreign = random.choice(_STATEMENT.findall(random.choice(seeds.sources())) or [own])
            words, known = ([token.strip() for token in seeds.TOKEN.findall(each)] for each in (foreign, before + own))
            names = [known[at] for at in _variables(known)][-20:] or ["x"]
            renamed = {words[at]: random.choice(names) for at in _variables(words)}
            return f"{before}{own} {{ {' '.join(renamed.get(word, word) for word in words)} }}{after}"
    text = re.sub(r"\bTensorView<(float|double)>", r"DiffTensorView<\1>", text.replace("[Differentiable]", ""))
    text = re.sub(r"^(?=.*\b(void|float\d?|double\d?) \w+\(.*\))(?!#)", "[Differentiable] ", text, flags=re.MULTILINE)
    return re.sub(r"(?<!\$)\b(?=(for|while) \()", "[MaxIters(4)] ", text)


def source(text, random):
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        text = random.choice([_change_tokens, _change_tokens, _change_statements])(text, random)
    return text


def _any_expression(random, depth):
    if depth == 0:
        return random.choice(TERMS)
    return re.sub("@", lambda _: _any_expression(random, random.randrange(depth)), random.choice(FORMS))


def expression(text, random):
    """Each line is one expression."""
    lines = text.split("\n")
    at = random.randrange(len(lines))
    grown = random.choice(FORMS).replace("@", lines[at], 1).replace("@", random.choice(TERMS))
    lines[at] = random.choice([grown, _any_expression(random, random.randrange(4))])
    return "\n".join(lines)


def manifest(text, random):
    lines = text.split("\n")
    at = random.randrange(len(lines))
    other = random.choice(seeds.manifest_lines())
    values = list(re.finditer(r'"[^"]*"|\b\d+\b|(?<== ).*', lines[at]))
    keys = list(re.finditer(r"[\w-]+(?= =|[.\]])", lines[at]))
    match random.choice(["drop", "insert", "value", "value", "value", "key"]):
        case "value" if values:
            found, new = random.choice(values), random.choice([*VALUES, other.partition("= ")[2]])
        case "key" if keys:
            found, new = random.choice(keys), random.choice([*VALUES[:16], *AWKWARD_NAMES, other.partition(" ")[0]])
        case choice:
            lines[at : at + 1] = [] if choice == "drop" else [lines[at], other]
            return "\n".join(lines)
    lines[at] = lines[at][: found.start()] + new + lines[at][found.end() :]
    return "\n".join(lines)
