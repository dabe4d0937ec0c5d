// All that the two ABIs share, as one unit: apart, these files would spend half of their time on Python.h.
#include "batches.cpp"
#include "launch.cpp"
#include "objects.cpp"
#include "operators.cpp"
#include "records.cpp"
#include "tensors.cpp"
#include "threads.cpp"
#include "values.cpp"
