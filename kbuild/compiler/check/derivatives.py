NAMING_THEIR_PRIMAL = set()
INTRINSICS = {}


def describe(cx, signature, function):
    pass


def kernel(cx, callee, function, span):
    return function
