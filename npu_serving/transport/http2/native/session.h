/* What the extension's files share. ../session.py describes it as Python sees it.
 * A function that returns int gives 0, or -1 with a Python exception set. */
#pragma once

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "library.h"

/* The kinds of event, as in ../session.py. */
enum { CALL, OPENED, DATA, ENDED, RESET, OUTPUT, OVER };
/* Before each gRPC message: whether it is compressed, and its length. */
enum { PREFIX_SIZE = 5 };

typedef struct {
    PyObject *array; /* A bytearray of at least `size` bytes, or NULL. */
    size_t size;
} Buffer;

typedef struct Message {
    struct Message *next;
    PyObject *bytes;
} Message;

typedef struct Stream {
    struct Stream *next, **link;
    int32_t id;
    bool is_announced; /* Python has had its CALL or OPENED. */
    bool has_headers, has_arrived, has_replied, is_finished;

    /* The request, held back for as long as it may prove to be one plain message. */
    PyObject *path, *noted, *body; /* `noted` is a dict of the headers that Python reads. */
    uint8_t prefix[PREFIX_SIZE];
    size_t prefix_size, body_size;

    /* The reply. `offset` is how much has left of the first message, its prefix included. */
    Message *first, *last;
    size_t offset, unsent;
    PyObject *trailers;
} Stream;

typedef struct {
    PyObject_HEAD
    ng_session *ng;
    Stream *streams;
    PyObject *stream_paths, *events;
    Py_ssize_t max_header_size, max_body_size;
    Buffer headers;     /* One serves all streams, since header blocks never interleave. */
    size_t header_cost; /* As SETTINGS_MAX_HEADER_LIST_SIZE counts it. */
    unsigned seen;      /* The kinds of header in the block so far, as receive.c names them. */
    Buffer output;
    size_t unsent;
    bool is_over, is_busy;
} Session;

/* What a callback returns to the library. */
static inline int outcome(int failed) { return failed ? NG_ERR_CALLBACK_FAILURE : 0; }

/* state.c */
int append(Buffer *buffer, const void *data, size_t size);
PyObject *take(Buffer *buffer);
int emit(Session *self, PyObject *event);
int check(ssize_t result);
Stream *new_stream(Session *self, int32_t id);
Stream *find_stream(Session *self, int32_t id);
void drop_first_message(Stream *stream);
void free_stream(Session *self, Stream *stream);

/* receive.c */
void set_receiving_callbacks(ng_session_callbacks *callbacks);
int receive(Session *self, const char *data, size_t size);
PyObject *arriving(Session *self);

/* send.c */
void set_sending_callbacks(ng_session_callbacks *callbacks);
int queue_reply(Session *self, Stream *stream, PyObject *message, PyObject *trailers);
int write_frames(Session *self);
