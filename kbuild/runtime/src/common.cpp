// What the two ABIs share, as one unit: apart, these files would spend half of their time on Python.h.
// launch.cpp takes nearly as long as all of them, so it is compiled beside them.
#include "batches.cpp"
#include "objects.cpp"
#include "operators.cpp"
#include "records.cpp"
#include "tensors.cpp"
#include "threads.cpp"
#include "values.cpp"
