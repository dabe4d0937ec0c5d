// All that the portable headers have of ATen, with the standard headers that sources get through torch's.
#pragma once

#include <ATen/AccumulateType.h>
#include <ATen/OpMathType.h>
#include <c10/util/TypeSafeSignMath.h>
#include <c10/util/irange.h>
#include <kbuild/torch/context.h>
#include <kbuild/torch/dispatch.h>
#include <kbuild/torch/functions.h>
#include <kbuild/torch/logging.h>
#include <torch/headeronly/version.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cassert>
#include <cfloat>
#include <climits>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <map>
#include <mutex>
#include <numeric>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <variant>

// A compiler would spend a second on these. The build sets the macro unless the source seems to want them.
#ifndef C10_WITHOUT_LARGE_HEADERS
#include <chrono>
#include <deque>
#include <fstream>
#include <iomanip>
#include <list>
#include <queue>
#include <random>
#include <thread>
#endif
