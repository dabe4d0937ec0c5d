import pytest

from kbuild.compiler.ir import ops
from kbuild.compiler.ir.nodes import Function, Module, Op, Region, Value
from kbuild.compiler.ir.types import INT
from kbuild.compiler.ir.verifier import InvalidIR, verify


def use_out_of_scope(builder, i, flag):
    with builder.when(flag):
        inner = builder.add(i, i)
    builder.mul(inner, i)


def defined_twice(builder, i, flag):
    builder.region.ops.append(builder.add(i, i).op)


def wrong_result_type(builder, i, flag):
    builder.lt(i, i).type = INT


def wrong_operand_type(builder, i, flag):
    builder.add(i, i).op.operands = (i, flag)


def ops_after_the_end(builder, i, flag):
    builder.add(i, i)
    builder.region.ops.insert(0, Op(ops.RETURN, (), None, (), [], None))


def break_outside_a_loop(builder, i, flag):
    with builder.when(flag):
        builder.op(ops.BREAK)


def wrong_return(builder, i, flag):
    builder.op(ops.RETURN, i)


def wrong_carried_value(builder, i, flag):
    with builder.inside(Region(Value(INT), Value(INT))) as body:
        builder.op(ops.CONTINUE, flag)
    builder.for_(body, i, i, i, i)


def region_with_no_end(builder, i, flag):
    builder.op(ops.IF, flag, attribute=(), regions=(Region(), Region()))


def callee_not_in_the_module(builder, i, flag):
    builder.call(Function("g", Region()))


FAULTS = {
    use_out_of_scope: "out of scope",
    defined_twice: "defined twice",
    wrong_result_type: "wrong result types",
    wrong_operand_type: "expected operands",
    ops_after_the_end: "ops follow",
    break_outside_a_loop: "nowhere to go",
    wrong_return: "expected operands",
    wrong_carried_value: "expected operands",
    region_with_no_end: "no terminator",
    callee_not_in_the_module: "not an earlier function",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_are_found_and_shown_with_their_function(builder, fault):
    i, _, _, flag, _ = builder.function.parameters
    fault(builder, i, flag)
    builder.op(ops.RETURN)
    with pytest.raises(InvalidIR, match=rf"{FAULTS[fault]}.*\nhelper @f"):
        verify(Module([builder.function]))
