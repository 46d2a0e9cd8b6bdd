/* Replies to frames. A message is copied once, from the handler's bytes into the output. */
#include "session.h"

enum { FRAME_HEADER_SIZE = 9, MOST_TRAILERS = 8, LONG_OUTPUT = 4 << 20 };

#define FIXED(name, value) \
    {(uint8_t *)name, (uint8_t *)value, sizeof name - 1, sizeof value - 1, \
     NG_NV_FLAG_NO_COPY_NAME | NG_NV_FLAG_NO_COPY_VALUE}
static const ng_nv HEADERS[] = {FIXED(":status", "200"), FIXED("content-type", "application/grpc")};
enum { HEADER_COUNT = sizeof HEADERS / sizeof *HEADERS };

/* `trailers` is a tuple of pairs of bytes. A call with no message has them in its headers. */
static int submit_trailers(Session *self, Stream *stream, PyObject *trailers) {
    ng_nv fields[HEADER_COUNT + MOST_TRAILERS];
    size_t count = stream->has_replied ? 0 : HEADER_COUNT;
    memcpy(fields, HEADERS, count * sizeof *fields);
    Py_ssize_t given = PyTuple_Size(trailers);
    if (given > MOST_TRAILERS) PyErr_SetString(PyExc_ValueError, "too many trailers");
    if (given > MOST_TRAILERS || given < 0) return -1;
    for (Py_ssize_t i = 0; i < given; i++) {
        char *name, *value;
        Py_ssize_t name_size, size;
        if (!PyArg_ParseTuple(PyTuple_GetItem(trailers, i), "y#y#", &name, &name_size, &value,
                              &size))
            return -1;
        fields[count++] = (ng_nv){(uint8_t *)name, (uint8_t *)value, name_size, size, 0};
    }
    return check(
        ng.submit_headers(self->ng, NG_FLAG_END_STREAM, stream->id, NULL, fields, count, NULL));
}

/* Says how much the next DATA frame holds; write_data then writes it. */
static ssize_t measure_data(ng_session *session, int32_t id, uint8_t *unused, size_t room,
                            uint32_t *flags, ng_data_source *source, void *user) {
    Stream *stream = find_stream(user, id);
    if (!stream) return NG_ERR_CALLBACK_FAILURE;
    *flags |= NG_DATA_FLAG_NO_COPY;
    if (stream->unsent > room) return room;
    *flags |= NG_DATA_FLAG_EOF;
    return stream->unsent;
}

/* Writes up to `room` bytes of the first message or of its prefix. Returns how many, or -1. */
static ssize_t write_piece(Session *self, Stream *stream, size_t room) {
    PyObject *message = stream->first->bytes;
    size_t total = PyBytes_Size(message), at = stream->offset;
    uint8_t prefix[PREFIX_SIZE] = {0, total >> 24, total >> 16, total >> 8, total};
    bool in_prefix = at < PREFIX_SIZE;
    const char *from =
        in_prefix ? (char *)prefix + at : PyBytes_AsString(message) + at - PREFIX_SIZE;
    size_t size = PREFIX_SIZE + (in_prefix ? 0 : total) - at;
    if (size > room) size = room;
    if (append(&self->output, from, size)) return -1;
    stream->unsent -= size;
    self->unsent -= size;
    if ((stream->offset += size) == PREFIX_SIZE + total) drop_first_message(stream);
    return size;
}

static int write_data(ng_session *session, ng_frame *frame, const uint8_t *header, size_t size,
                      ng_data_source *source, void *user) {
    Session *self = user;
    Stream *stream = find_stream(self, frame->hd.stream_id);
    if (!stream || append(&self->output, header, FRAME_HEADER_SIZE)) return NG_ERR_CALLBACK_FAILURE;
    for (ssize_t written; size; size -= written)
        if ((written = write_piece(self, stream, size)) < 0) return NG_ERR_CALLBACK_FAILURE;
    /* Not sooner, or they would overtake the data. */
    if (!stream->unsent && stream->trailers && submit_trailers(self, stream, stream->trailers))
        return NG_ERR_CALLBACK_FAILURE;
    /* A client's wide window would have a whole large reply copied in one call. */
    return self->output.size >= LONG_OUTPUT && !self->is_over ? NG_ERR_PAUSE : 0;
}

/* Once a call has ended, stops the rest of its upload. */
static int on_sent(ng_session *session, const ng_frame *frame, void *user) {
    if (frame->hd.type != NG_HEADERS || !(frame->hd.flags & NG_FLAG_END_STREAM)) return 0;
    Stream *stream = find_stream(user, frame->hd.stream_id);
    if (!stream || stream->has_arrived) return 0;
    return outcome(check(ng.submit_rst_stream(session, 0, stream->id, NG_NO_ERROR)));
}

void set_sending_callbacks(ng_session_callbacks *callbacks) {
    ng.session_callbacks_set_send_data_callback(callbacks, write_data);
    ng.session_callbacks_set_on_frame_send_callback(callbacks, on_sent);
}

static int queue_message(Session *self, Stream *stream, PyObject *object) {
    static const ng_data_provider provider = {.read_callback = measure_data};
    PyObject *bytes = PyBytes_FromObject(object);
    if (!bytes) return -1;
    size_t size = PyBytes_Size(bytes);
    Message *message = size <= UINT32_MAX ? PyMem_Malloc(sizeof *message) : NULL;
    if (!message) {
        Py_DECREF(bytes);
        PyErr_Format(PyExc_MemoryError, "cannot send a gRPC message of %zu bytes", size);
        return -1;
    }
    *message = (Message){.bytes = bytes};
    bool is_flowing = stream->first;
    *(is_flowing ? &stream->last->next : &stream->first) = message;
    stream->last = message;
    stream->unsent += PREFIX_SIZE + size;
    self->unsent += PREFIX_SIZE + size;

    if (!stream->has_replied &&
        check(ng.submit_headers(self->ng, 0, stream->id, NULL, HEADERS, HEADER_COUNT, NULL)))
        return -1;
    stream->has_replied = true;
    return is_flowing ? 0 : check(ng.submit_data(self->ng, 0, stream->id, &provider));
}

int queue_reply(Session *self, Stream *stream, PyObject *message, PyObject *trailers) {
    if (message != Py_None && queue_message(self, stream, message)) return -1;
    if (trailers == Py_None) return 0;
    stream->is_finished = true;
    Py_CLEAR(stream->body); /* It may be refused while it is still held back. */
    if (!stream->unsent) return submit_trailers(self, stream, trailers);
    stream->trailers = Py_NewRef(trailers);
    return 0;
}

int write_frames(Session *self) {
    const uint8_t *data;
    ssize_t size;
    while ((size = ng.session_mem_send(self->ng, &data)) > 0)
        if (append(&self->output, data, size)) return -1;
    return check(size);
}
