/* The type `Session`, as Python calls it. */
#include "session.h"

static ng_session_callbacks *callbacks;
static ng_option *option;

static PyObject *session_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    Session *self = (Session *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    PyObject *paths;
    int max_calls, window, frame_size;
    if (!PyArg_ParseTuple(arguments, "O(nniii)", &paths, &self->max_body_size,
                          &self->max_header_size, &max_calls, &window, &frame_size))
        goto failed;
    self->stream_paths = Py_NewRef(paths);
    ng_settings_entry settings[] = {
        {NG_SETTINGS_MAX_CONCURRENT_STREAMS, max_calls},
        {NG_SETTINGS_INITIAL_WINDOW_SIZE, window},
        {NG_SETTINGS_MAX_FRAME_SIZE, frame_size},
        {NG_SETTINGS_MAX_HEADER_LIST_SIZE, self->max_header_size},
    };
    if (!(self->events = PyList_New(0)) ||
        check(ng.session_server_new2(&self->ng, callbacks, self, option)) ||
        check(ng.submit_settings(self->ng, 0, settings, sizeof settings / sizeof *settings)) ||
        check(ng.submit_window_update(self->ng, 0, 0, window)))
        goto failed;
    return (PyObject *)self;
failed:
    Py_DECREF(self);
    return NULL;
}

static void session_dealloc(Session *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    if (self->ng) ng.session_del(self->ng);
    while (self->streams) free_stream(self, self->streams);
    Py_XDECREF(self->stream_paths);
    Py_XDECREF(self->events);
    Py_XDECREF(self->headers.array);
    Py_XDECREF(self->output.array);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* Any allocation may run a finalizer, and the library must not be entered twice. */
static int enter(Session *self) {
    if (self->is_busy) {
        PyErr_SetString(PyExc_RuntimeError, "the HTTP/2 session was called from inside itself");
        return -1;
    }
    self->is_busy = true;
    return 0;
}

static PyObject *leave(Session *self, PyObject *result) {
    self->is_busy = false;
    return result;
}

static PyObject *session_receive(Session *self, PyObject *bytes) {
    char *data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(bytes, &data, &size) || enter(self)) return NULL;
    PyObject *next = receive(self, data, size) ? NULL : PyList_New(0), *events = self->events;
    if (!next) return leave(self, NULL);
    self->events = next;
    return leave(self, events);
}

static PyObject *session_send(Session *self, PyObject *const *arguments, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "expected 3 arguments, got %zd", count);
    long id = PyLong_AsLong(arguments[0]);
    if ((id == -1 && PyErr_Occurred()) || enter(self)) return NULL;
    Stream *stream = find_stream(self, id);
    bool is_open = stream && !stream->is_finished && !self->is_over;
    int failed = is_open && queue_reply(self, stream, arguments[1], arguments[2]);
    return leave(self, failed ? NULL : Py_NewRef(Py_None));
}

static PyObject *session_output(Session *self, PyObject *unused) {
    if (enter(self)) return NULL;
    return leave(self, write_frames(self) ? NULL : take(&self->output));
}

static PyObject *session_unsent(Session *self, PyObject *number) {
    long id = PyLong_AsLong(number);
    if (id == -1 && PyErr_Occurred()) return NULL;
    if (!id) return PyLong_FromSize_t(self->unsent);
    Stream *stream = find_stream(self, id);
    return PyLong_FromSize_t(stream ? stream->unsent : 0);
}

static PyObject *session_arriving(Session *self, PyObject *unused) {
    return enter(self) ? NULL : leave(self, arriving(self));
}

static PyObject *session_forget(Session *self, PyObject *unused) {
    if (enter(self)) return NULL;
    self->is_over = true;
    while (self->streams) {
        ng.session_set_stream_user_data(self->ng, self->streams->id, NULL);
        free_stream(self, self->streams);
    }
    return leave(self, Py_NewRef(Py_None));
}

static PyObject *session_close(Session *self, PyObject *unused) {
    if (enter(self)) return NULL;
    self->is_over = true;
    /* Terminating discards the frames that wait. */
    int failed = write_frames(self) || check(ng.session_terminate_session(self->ng, NG_NO_ERROR));
    return leave(self, failed ? NULL : Py_NewRef(Py_None));
}

static PyMethodDef methods[] = {
    {"receive", (PyCFunction)session_receive, METH_O, NULL},
    {"send", (PyCFunction)(void (*)(void))session_send, METH_FASTCALL, NULL},
    {"output", (PyCFunction)session_output, METH_NOARGS, NULL},
    {"unsent", (PyCFunction)session_unsent, METH_O, NULL},
    {"arriving", (PyCFunction)session_arriving, METH_NOARGS, NULL},
    {"forget", (PyCFunction)session_forget, METH_NOARGS, NULL},
    {"close", (PyCFunction)session_close, METH_NOARGS, NULL},
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_new, session_new}, {Py_tp_dealloc, session_dealloc}, {Py_tp_methods, methods}, {0}};
static PyType_Spec spec = {"npu_serving.transport.http2._nghttp2.Session", sizeof(Session), 0,
                           Py_TPFLAGS_DEFAULT, slots};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_nghttp2", .m_size = -1};

PyMODINIT_FUNC PyInit__nghttp2(void) {
    const char *why_not = load_library();
    if (why_not) return PyErr_Format(PyExc_ImportError, "%s", why_not);
    if (check(ng.session_callbacks_new(&callbacks)) || check(ng.option_new(&option))) return NULL;
    /* HTTP's rules for headers refuse metadata that gRPC allows, so receive.c checks them. */
    ng.option_set_no_http_messaging(option, 1);
    set_receiving_callbacks(callbacks);
    set_sending_callbacks(callbacks);

    PyObject *type = PyType_FromSpec(&spec), *module = type ? PyModule_Create(&definition) : NULL;
    if (module && PyModule_AddObjectRef(module, "Session", type)) Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
