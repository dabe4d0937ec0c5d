from kbuild.compiler.ir import ops, types
from kbuild.compiler.ir.nodes import Module, Region, Value, constant, zero
from kbuild.compiler.ir.printer import print_module
from kbuild.compiler.ir.types import FLOAT, INT
from kbuild.compiler.ir.verifier import verify

EXPECTED = """\
helper @f(%i: int, %j: int, %x: float, %flag: bool, %t: TensorView<float>) {
  %cell: Ptr<int2> = variable
  store %cell, {1, 2}
  %0: float = for [unroll=0] 0, %j, 1, %x (%i.1: int, %sum: float) {
    if %flag {
      break %sum
    }
    %1: float = mul %sum, 0.5
    continue %1
  }
  if %flag {
    store %cell, {}
  } else {
    fence ['block']
  }
  return
}
"""


def test_a_valid_function_as_text(builder):
    _, j, x, flag, _ = builder.function.parameters
    pair = types.vector(INT, 2)
    cell = builder.variable(pair, "cell", builder.make(pair, [constant(INT, 1), constant(INT, 2)]))
    with builder.inside(Region(Value(INT, "i"), Value(FLOAT, "sum"))) as body:
        with builder.when(flag):
            builder.op(ops.BREAK, body.arguments[1])
        builder.op(ops.CONTINUE, builder.mul(body.arguments[1], 0.5))
    builder.for_(body, constant(INT, 0), j, constant(INT, 1), x, hints=ops.Loop(unroll=0))
    with builder.inside(Region()) as then:
        builder.store(cell, zero(pair))
    with builder.inside(Region()) as otherwise:
        builder.op(ops.FENCE, attribute="block")
    builder.if_(flag, then, otherwise)
    builder.op(ops.RETURN)
    module = Module([builder.function])
    verify(module)
    assert print_module(module) == EXPECTED
