/* Buffers, events and streams: who owns what. */
#include "session.h"

int append(Buffer *buffer, const void *data, size_t size) {
    if (!buffer->array && !(buffer->array = PyByteArray_FromStringAndSize(NULL, 256))) return -1;
    size_t end = buffer->size + size;
    if (end > (size_t)PyByteArray_Size(buffer->array) &&
        PyByteArray_Resize(buffer->array, end + end / 2))
        return -1;
    memcpy(PyByteArray_AsString(buffer->array) + buffer->size, data, size);
    buffer->size = end;
    return 0;
}

/* Hands the bytes over without a copy, and leaves the buffer empty. */
PyObject *take(Buffer *buffer) {
    if (!buffer->array) return PyByteArray_FromStringAndSize(NULL, 0);
    if (PyByteArray_Resize(buffer->array, buffer->size)) return NULL;
    PyObject *array = buffer->array;
    *buffer = (Buffer){0};
    return array;
}

/* Takes over the reference to `event`, which is NULL if it could not be built. */
int emit(Session *self, PyObject *event) {
    int failed = event ? PyList_Append(self->events, event) : -1;
    Py_XDECREF(event);
    return failed;
}

/* Turns the library's error code into an exception, unless a callback has set one. */
int check(ssize_t result) {
    if (result >= 0) return 0;
    if (!PyErr_Occurred()) PyErr_Format(PyExc_RuntimeError, "nghttp2: %s", ng.strerror(result));
    return -1;
}

Stream *new_stream(Session *self, int32_t id) {
    Stream *stream = PyMem_Malloc(sizeof *stream);
    if (!stream) return (Stream *)PyErr_NoMemory();
    *stream = (Stream){.next = self->streams, .link = &self->streams, .id = id};
    if (stream->next) stream->next->link = &stream->next;
    self->streams = stream;
    return check(ng.session_set_stream_user_data(self->ng, id, stream)) ? NULL : stream;
}

Stream *find_stream(Session *self, int32_t id) {
    return ng.session_get_stream_user_data(self->ng, id);
}

void drop_first_message(Stream *stream) {
    Message *message = stream->first;
    stream->first = message->next;
    stream->offset = 0;
    Py_DECREF(message->bytes);
    PyMem_Free(message);
}

void free_stream(Session *self, Stream *stream) {
    *stream->link = stream->next;
    if (stream->next) stream->next->link = stream->link;
    self->unsent -= stream->unsent;
    while (stream->first) drop_first_message(stream);
    Py_XDECREF(stream->path);
    Py_XDECREF(stream->noted);
    Py_XDECREF(stream->body);
    Py_XDECREF(stream->trailers);
    PyMem_Free(stream);
}
