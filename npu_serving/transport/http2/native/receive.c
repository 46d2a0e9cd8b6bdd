/* Frames to events. A request that is one plain message becomes one CALL. Any other is passed on
 * piece by piece from the moment that shows, so that Python alone judges and refuses. */
#include "session.h"

enum { HEADER_OVERHEAD = 32, HEADER_LEEWAY = 4, GROWTH = 8 };
/* The kinds of header. A request has each of the first three once, and its metadata comes last. */
enum { METHOD = 1, SCHEME = 2, PATH = 4, AUTHORITY = 8, METADATA = 16, MALFORMED = 32 };
enum { REQUIRED = METHOD | SCHEME | PATH };

/* All that Python reads of a unary call's headers. ../../access.py names the last four. */
static const char *const NOTED[] = {
    "grpc-timeout", "grpc-encoding", "authorization", "x-request-id",    "traceparent",
    "tracestate",   "origin",        "forwarded",     "x-forwarded-for", "x-real-ip",
};

#define IS(text) (name_size == strlen(text) && !memcmp(name, text, name_size))

static int keep(PyObject **place, PyObject *value) {
    Py_XDECREF(*place);
    return (*place = value) ? 0 : -1;
}

/* The last header block, which on_header stored as two sizes, a name and a value for each. */
static PyObject *all_headers(Session *self) {
    PyObject *headers = PyDict_New();
    for (size_t at = 0, sizes[2]; headers && at < self->headers.size;) {
        const char *entry = PyByteArray_AsString(self->headers.array) + at;
        memcpy(sizes, entry, sizeof sizes);
        PyObject *name = PyBytes_FromStringAndSize(entry + sizeof sizes, sizes[0]);
        PyObject *value = PyBytes_FromStringAndSize(entry + sizeof sizes + sizes[0], sizes[1]);
        if (!name || !value || PyDict_SetItem(headers, name, value)) Py_CLEAR(headers);
        Py_XDECREF(name);
        Py_XDECREF(value);
        at += sizeof sizes + sizes[0] + sizes[1];
    }
    return headers;
}

static int announce(Session *self, Stream *stream, PyObject *headers) {
    stream->is_announced = true;
    return emit(self, Py_BuildValue("iiON", OPENED, stream->id, stream->path, headers));
}

static int pass_on(Session *self, Stream *stream, const void *data, Py_ssize_t size) {
    if (!size || stream->is_finished) return 0;
    return emit(self, Py_BuildValue("iiy#", DATA, stream->id, data, size));
}

static int stop_holding(Session *self, Stream *stream) {
    int failed = announce(self, stream, Py_NewRef(stream->noted)) ||
                 pass_on(self, stream, stream->prefix, stream->prefix_size) ||
                 (stream->body &&
                  pass_on(self, stream, PyBytes_AsString(stream->body), stream->body_size));
    Py_CLEAR(stream->body);
    return -failed;
}

static size_t stated_size(const Stream *stream) {
    const uint8_t *bytes = stream->prefix;
    return (size_t)bytes[1] << 24 | bytes[2] << 16 | bytes[3] << 8 | bytes[4];
}

/* Room grows through ..., 1/64, 1/8 and all of the stated size. So a false prefix reserves little,
 * the last room is the very bytes object that Python gets, and only 1/7 is copied twice. */
static int hold(Stream *stream, const uint8_t *data, size_t size) {
    size_t end = stream->body_size + size;
    if (!stream->body || end > (size_t)PyBytes_Size(stream->body)) {
        size_t room = stated_size(stream);
        while (room >= GROWTH && room / GROWTH >= end) room /= GROWTH;
        PyObject *body = PyBytes_FromStringAndSize(NULL, room);
        if (!body) return -1;
        if (stream->body)
            memcpy(PyBytes_AsString(body), PyBytes_AsString(stream->body), stream->body_size);
        keep(&stream->body, body);
    }
    memcpy(PyBytes_AsString(stream->body) + stream->body_size, data, size);
    stream->body_size = end;
    return 0;
}

static int end_headers(Session *self, Stream *stream) {
    if (!stream->path && keep(&stream->path, PyUnicode_FromString(""))) return -1;
    if (!stream->noted && keep(&stream->noted, PyDict_New())) return -1;
    if (self->header_cost > (size_t)self->max_header_size)
        return announce(self, stream, all_headers(self));
    int is_a_stream = PySequence_Contains(self->stream_paths, stream->path);
    return is_a_stream > 0 ? announce(self, stream, all_headers(self)) : is_a_stream;
}

static int end_request(Session *self, Stream *stream) {
    stream->has_arrived = true;
    if (stream->is_finished && !stream->is_announced) return 0; /* Refused while held back. */
    if (!stream->is_announced && stream->body && stream->body_size == stated_size(stream)) {
        stream->is_announced = true;
        PyObject *body = stream->body;
        stream->body = NULL;
        return emit(self,
                    Py_BuildValue("iiOON", CALL, stream->id, stream->path, stream->noted, body));
    }
    if (!stream->is_announced && stop_holding(self, stream)) return -1;
    return emit(self, Py_BuildValue("ii", ENDED, stream->id));
}

static int note(Stream *stream, const char *name, const char *value, size_t size) {
    if (!stream->noted && keep(&stream->noted, PyDict_New())) return -1;
    PyObject *key = PyBytes_FromString(name), *bytes = PyBytes_FromStringAndSize(value, size);
    int failed = key && bytes ? PyDict_SetItem(stream->noted, key, bytes) : -1;
    Py_XDECREF(key);
    Py_XDECREF(bytes);
    return failed;
}

static int on_begin_headers(ng_session *session, const ng_frame *frame, void *user) {
    Session *self = user;
    self->headers.size = self->header_cost = self->seen = 0;
    int32_t id = frame->hd.stream_id;
    return outcome(!find_stream(self, id) && !new_stream(self, id));
}

static bool is_blank(char character) { return character == ' ' || character == '\t'; }

static unsigned kind_of(unsigned seen, const uint8_t *name, size_t name_size, const uint8_t *value,
                        size_t size) {
    if (!ng.check_header_name(name, name_size) || !ng.check_header_value(value, size))
        return MALFORMED;
    if (*name != ':') return METADATA;
    unsigned kind = IS(":method") * METHOD | IS(":scheme") * SCHEME | IS(":path") * PATH |
                    IS(":authority") * AUTHORITY;
    /* A proxy's rule for "/a" would not match "/a ", so that must not become "/a" here. */
    if (!size || is_blank(value[0]) || is_blank(value[size - 1])) return MALFORMED;
    return kind && !(seen & (kind | METADATA)) ? kind : MALFORMED;
}

static int on_header(ng_session *session, const ng_frame *frame, const uint8_t *name,
                     size_t name_size, const uint8_t *bytes, size_t size, uint8_t flags,
                     void *user) {
    Session *self = user;
    const char *value = (const char *)bytes;
    self->header_cost += name_size + size + HEADER_OVERHEAD;
    if (self->header_cost / HEADER_LEEWAY > (size_t)self->max_header_size)
        return NG_ERR_CALLBACK_FAILURE;
    Stream *stream = find_stream(self, frame->hd.stream_id);
    if (!stream || stream->has_headers) return 0; /* A caller's trailers mean nothing. */
    self->seen |= kind_of(self->seen, name, name_size, bytes, size);
    /* gRPC allows spaces around a value, as in "Bearer ". They go, as in HTTP/1.1. */
    while (size && is_blank(*value)) value++, size--;
    while (size && is_blank(value[size - 1])) size--;

    size_t sizes[] = {name_size, size};
    if (append(&self->headers, sizes, sizeof sizes) || append(&self->headers, name, name_size) ||
        append(&self->headers, value, size))
        return NG_ERR_CALLBACK_FAILURE;
    if (IS(":path"))
        return outcome(keep(&stream->path, PyUnicode_DecodeUTF8(value, size, "replace")));
    for (size_t i = 0; i < sizeof NOTED / sizeof *NOTED; i++)
        if (IS(NOTED[i])) return outcome(note(stream, NOTED[i], value, size));
    return 0;
}

static int on_data(ng_session *session, uint8_t flags, int32_t id, const uint8_t *data, size_t size,
                   void *user) {
    Session *self = user;
    Stream *stream = find_stream(self, id);
    if (!stream || !stream->has_headers || stream->is_finished) return 0;
    if (!stream->is_announced) {
        for (; size && stream->prefix_size < PREFIX_SIZE; size--)
            stream->prefix[stream->prefix_size++] = *data++;
        if (stream->prefix_size < PREFIX_SIZE) return 0;
        size_t stated = stated_size(stream);
        bool is_plain = !stream->prefix[0] && stated <= (size_t)self->max_body_size;
        if (is_plain && stream->body_size + size <= stated)
            return outcome(hold(stream, data, size));
        if (stop_holding(self, stream)) return NG_ERR_CALLBACK_FAILURE;
    }
    return outcome(pass_on(self, stream, data, size));
}

static int on_frame(ng_session *session, const ng_frame *frame, void *user) {
    if (frame->hd.type != NG_HEADERS && frame->hd.type != NG_DATA) return 0;
    Stream *stream = find_stream(user, frame->hd.stream_id);
    if (!stream) return 0;
    if (!stream->has_headers) {
        if (frame->hd.type != NG_HEADERS) return 0;
        if ((((Session *)user)->seen & (REQUIRED | MALFORMED)) != REQUIRED) {
            stream->has_headers = stream->is_finished = true;
            return outcome(check(ng.submit_rst_stream(session, 0, stream->id, NG_PROTOCOL_ERROR)));
        }
        if (end_headers(user, stream)) return NG_ERR_CALLBACK_FAILURE;
        stream->has_headers = true;
    }
    return outcome(frame->hd.flags & NG_FLAG_END_STREAM && end_request(user, stream));
}

static int on_close(ng_session *session, int32_t id, uint32_t error, void *user) {
    Stream *stream = find_stream(user, id);
    if (!stream) return 0;
    bool is_awaited = stream->is_announced && !stream->is_finished;
    ng.session_set_stream_user_data(session, id, NULL);
    free_stream(user, stream);
    return outcome(is_awaited && emit(user, Py_BuildValue("ii", RESET, id)));
}

void set_receiving_callbacks(ng_session_callbacks *callbacks) {
    ng.session_callbacks_set_on_begin_headers_callback(callbacks, on_begin_headers);
    ng.session_callbacks_set_on_header_callback(callbacks, on_header);
    ng.session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
    ng.session_callbacks_set_on_frame_recv_callback(callbacks, on_frame);
    ng.session_callbacks_set_on_stream_close_callback(callbacks, on_close);
}

int receive(Session *self, const char *data, size_t size) {
    if (self->is_over) return 0;
    ssize_t result = ng.session_mem_recv(self->ng, (const uint8_t *)data, size);
    if (result < 0) {
        /* The library answers other faults itself. These are a bad preface, floods and bombs. */
        self->is_over = true;
        if (PyErr_Occurred()) return -1;
        bool is_preface = result == NG_ERR_BAD_CLIENT_MAGIC;
        uint32_t error = is_preface ? NG_PROTOCOL_ERROR : NG_ENHANCE_YOUR_CALM;
        if (check(ng.session_terminate_session(self->ng, error))) return -1;
    }
    /* A stream that the library resets closes only as that is written, and Python must hear. */
    if (write_frames(self)) return -1;
    self->is_over |= !ng.session_want_read(self->ng);
    if (!self->is_over && !self->output.size) return 0;
    return emit(self, Py_BuildValue("ii", self->is_over ? OVER : OUTPUT, 0));
}

PyObject *arriving(Session *self) {
    PyObject *found = PyList_New(0);
    for (Stream *stream = self->streams; found && stream; stream = stream->next) {
        if (!stream->has_headers || stream->is_announced || stream->is_finished) continue;
        Py_ssize_t room = stream->body ? PyBytes_Size(stream->body) : 0;
        PyObject *entry = Py_BuildValue("iOOn", stream->id, stream->path, stream->noted, room);
        if (!entry || PyList_Append(found, entry)) Py_CLEAR(found);
        Py_XDECREF(entry);
    }
    return found;
}
