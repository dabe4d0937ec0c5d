// The small library that has a hand-written module's usual file name, such as `_C.abi3.so`.
//
// The module's real library needs torch's, which the dynamic linker finds only once torch is imported. This one needs
// nothing, so it can import torch and check its version first. The build defines KB_INIT, the name of the module's init
// function, and KB_SCRIPT, the Python that turns `loader`, this file's path, into `library`, the real one's.
#define _GNU_SOURCE
#include <Python.h>
#include <dlfcn.h>

#define TEXT_OF(name) #name
#define EXPANDED_TEXT_OF(name) TEXT_OF(name)

// It returns null if Python has raised.
static void* open_library(void) {
    Dl_info self;
    dladdr((void*)open_library, &self);
    PyObject* names = Py_BuildValue("{sNsO}", "loader", PyUnicode_DecodeFSDefault(self.dli_fname), "__builtins__",
                                    PyEval_GetBuiltins());
    PyObject* code = names ? Py_CompileString(KB_SCRIPT, "<kbuild's loader>", Py_file_input) : NULL;
    PyObject* result = code ? PyEval_EvalCode(code, names, names) : NULL;
    PyObject* path = result ? PyUnicode_EncodeFSDefault(PyDict_GetItemString(names, "library")) : NULL;
    void* library = path ? dlopen(PyBytes_AsString(path), RTLD_NOW) : NULL;
    if (path && !library) PyErr_Format(PyExc_ImportError, "%s", dlerror());
    Py_XDECREF(path);
    Py_XDECREF(result);
    Py_XDECREF(code);
    Py_XDECREF(names);
    return library;
}

// `torch.ops.load_library` only opens this file, and expects the operators to be registered then. An error stays
// pending, and makes that call raise. Importing torch is left to the init function, outside the dynamic linker's lock.
__attribute__((constructor)) static void register_operators(void) {
    PyGILState_STATE gil = PyGILState_Ensure();
    if (PyDict_GetItemString(PyImport_GetModuleDict(), "torch")) open_library();
    PyGILState_Release(gil);
}

PyMODINIT_FUNC KB_INIT(void) {
    static PyModuleDef only_operators = {PyModuleDef_HEAD_INIT, "operators"};
    PyErr_Clear();
    void* library = open_library();
    if (!library) return NULL;
    PyObject* (*init)(void) = dlsym(library, EXPANDED_TEXT_OF(KB_INIT));
    return init ? init() : PyModuleDef_Init(&only_operators);
}
