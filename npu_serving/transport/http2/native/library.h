/* The part of libnghttp2's ABI that we use, so that building needs none of its headers.
 * `ng_x` is its `nghttp2_x`; tests/transport/test_http2_abi.py holds each line to the real header. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum {
    NG_DATA = 0,
    NG_HEADERS = 1,
    NG_FLAG_END_STREAM = 1,
    NG_NV_FLAG_NO_COPY_NAME = 2,
    NG_NV_FLAG_NO_COPY_VALUE = 4,
    NG_DATA_FLAG_EOF = 1,
    NG_DATA_FLAG_NO_COPY = 4,
    NG_SETTINGS_MAX_CONCURRENT_STREAMS = 3,
    NG_SETTINGS_INITIAL_WINDOW_SIZE = 4,
    NG_SETTINGS_MAX_FRAME_SIZE = 5,
    NG_SETTINGS_MAX_HEADER_LIST_SIZE = 6,
    NG_NO_ERROR = 0,
    NG_PROTOCOL_ERROR = 1,
    NG_ENHANCE_YOUR_CALM = 11,
    NG_ERR_PAUSE = -526,
    NG_ERR_CALLBACK_FAILURE = -902,
    NG_ERR_BAD_CLIENT_MAGIC = -903,
};

typedef struct ng_session ng_session;
typedef struct ng_session_callbacks ng_session_callbacks;
typedef struct ng_option ng_option;
typedef struct ng_priority_spec ng_priority_spec;

typedef struct { size_t length; int32_t stream_id; uint8_t type, flags, reserved; } ng_frame_hd;
typedef struct { uint8_t *name, *value; size_t namelen, valuelen; uint8_t flags; } ng_nv;
typedef struct { int32_t settings_id; uint32_t value; } ng_settings_entry;
typedef union { int fd; void *ptr; } ng_data_source;
/* Only its first member: the library makes every frame, and we read no further. */
typedef union { ng_frame_hd hd; } ng_frame;

#define NG_READER(name) \
    ssize_t (*name)(ng_session *, int32_t, uint8_t *, size_t, uint32_t *, ng_data_source *, void *)
typedef struct { ng_data_source source; NG_READER(read_callback); } ng_data_provider;

#define NG_SETTER(F, name, ...) \
    F(void, session_callbacks_set_##name##_callback, ng_session_callbacks *, \
      int (*)(ng_session *, __VA_ARGS__, void *))

/* F(result, name, arguments...) */
#define NG_FUNCTIONS(F) \
    F(int, session_callbacks_new, ng_session_callbacks **) \
    NG_SETTER(F, on_begin_headers, const ng_frame *) \
    NG_SETTER(F, on_header, const ng_frame *, const uint8_t *, size_t, const uint8_t *, size_t, \
              uint8_t) \
    NG_SETTER(F, on_data_chunk_recv, uint8_t, int32_t, const uint8_t *, size_t) \
    NG_SETTER(F, on_frame_recv, const ng_frame *) \
    NG_SETTER(F, on_frame_send, const ng_frame *) \
    NG_SETTER(F, on_stream_close, int32_t, uint32_t) \
    NG_SETTER(F, send_data, ng_frame *, const uint8_t *, size_t, ng_data_source *) \
    F(int, option_new, ng_option **) \
    F(void, option_set_no_http_messaging, ng_option *, int) \
    F(int, session_server_new2, ng_session **, const ng_session_callbacks *, void *, \
      const ng_option *) \
    F(void, session_del, ng_session *) \
    F(ssize_t, session_mem_recv, ng_session *, const uint8_t *, size_t) \
    F(ssize_t, session_mem_send, ng_session *, const uint8_t **) \
    F(int, session_want_read, ng_session *) \
    F(int, session_terminate_session, ng_session *, uint32_t) \
    F(void *, session_get_stream_user_data, ng_session *, int32_t) \
    F(int, session_set_stream_user_data, ng_session *, int32_t, void *) \
    F(int, submit_settings, ng_session *, uint8_t, const ng_settings_entry *, size_t) \
    F(int, submit_window_update, ng_session *, uint8_t, int32_t, int32_t) \
    F(int32_t, submit_headers, ng_session *, uint8_t, int32_t, const ng_priority_spec *, \
      const ng_nv *, size_t, void *) \
    F(int, submit_data, ng_session *, uint8_t, int32_t, const ng_data_provider *) \
    F(int, submit_rst_stream, ng_session *, uint8_t, int32_t, uint32_t) \
    F(int, check_header_name, const uint8_t *, size_t) \
    F(int, check_header_value, const uint8_t *, size_t) \
    F(const char *, strerror, int)

#define NG_POINTER(result, name, ...) result (*name)(__VA_ARGS__);
extern struct library { NG_FUNCTIONS(NG_POINTER) } ng;

/* Fills `ng`. Returns NULL, or why it could not. */
const char *load_library(void);
