/* The module `stepwell._native._extension`. */

#define IMPORTS_NUMPY
#include "extension.h"

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "stepwell._native._extension",
    .m_doc = "The stepping loop, the reading of results and the wait for a message, in C.",
    .m_size = -1,
};

PyMODINIT_FUNC
PyInit__extension(void)
{
    import_array();
    PyObject *module = PyModule_Create(&definition);
    if (module == NULL) {
        return NULL;
    }
#ifdef Py_GIL_DISABLED
    /* A block and a channel each belong to one thread at a time. */
    PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    if (add_row_loop(module) < 0 || add_record_columns(module) < 0 || add_finals(module) < 0 ||
        add_channel(module) < 0 || add_signals(module) < 0 || add_switch(module) < 0 ||
        add_frames(module) < 0 || add_plan(module) < 0 || add_digest(module) < 0 ||
        add_serving(module) < 0) {
        Py_CLEAR(module);
    }
    return module;
}
