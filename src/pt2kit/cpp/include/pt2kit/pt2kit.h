/* Runs the programs of a PT2 archive from C, and from any language that can call C.
 *
 * Text is UTF-8. A function that can fail returns a status, and pt2kit_last_error() then says why.
 * Free each handle that you are given, in any order. Freeing NULL does nothing.
 */
#ifndef PT2KIT_H
#define PT2KIT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum pt2kit_status {
  PT2KIT_OK = 0,
  PT2KIT_FILE,        /* The system cannot read or write the file. */
  PT2KIT_DAMAGED,     /* It is no archive, or contradicts itself. */
  PT2KIT_NO_PLAN,     /* It has no plan, or a stale one. */
  PT2KIT_UNSUPPORTED, /* This libtorch lacks an operator, a class, a dtype or a device. */
  PT2KIT_UNTRUSTED,   /* It names an operator that needs trust. */
  PT2KIT_LIMIT,       /* It is past one of the limits. */
  PT2KIT_INPUT,       /* The arguments of the call are wrong. */
  PT2KIT_FAILED,      /* An operator failed, or memory ran out. */
  PT2KIT_WRONG_FILE   /* It does not have the digest in the setting sha256. */
} pt2kit_status;

/* The message of this thread's last failure, which is valid until its next one. */
const char* pt2kit_last_error(void);

/* The threads that one call computes on, for every session and every thread of the process. */
pt2kit_status pt2kit_set_threads(int count);
int pt2kit_threads(void);

typedef struct pt2kit_archive pt2kit_archive;
typedef struct pt2kit_session pt2kit_session;
typedef struct pt2kit_value pt2kit_value;
struct DLManagedTensor;
struct DLManagedTensorVersioned;

/* Archives. The texts and ports that they return live as long as they do. */

/* A field of Options in options.hpp, such as {"fast", "1"}, {"sha256", "9f86..."} or
 * {"limits.members", "1000"}. A flag is "0" or "1", and a list takes one setting for each item. */
typedef struct pt2kit_setting {
  const char* name;
  const char* value;
} pt2kit_setting;

/* The options of pt2kit_open. Zeros stand for the defaults. The lists end with NULL. */
typedef struct pt2kit_options {
  const char* device;
  int mmap;
  int skip_crcs;
  const char* const* programs;
  const char* const* trust;
} pt2kit_options;

typedef struct pt2kit_port {
  const char* name;
  const char* kind; /* "tensor", "int", "float", "bool", "object" or "constant" */
  const char* dtype;
  const int64_t* sizes; /* -1 where the size varies */
  size_t rank;
  const char* description;
} pt2kit_port;

typedef struct pt2kit_program {
  const char* name;
  const pt2kit_port* inputs;
  size_t input_count;
  const pt2kit_port* outputs;
  size_t output_count;
} pt2kit_program;

pt2kit_status pt2kit_open_file(const char* path, const pt2kit_setting* settings, size_t count,
                               pt2kit_archive** out);
/* It keeps a copy of the bytes. */
pt2kit_status pt2kit_open_bytes(const void* bytes, size_t size, const pt2kit_setting* settings,
                                size_t count, pt2kit_archive** out);
/* `options` may be NULL. */
pt2kit_status pt2kit_open(const char* path, const pt2kit_options* options, pt2kit_archive** out);
void pt2kit_archive_free(pt2kit_archive* archive);

/* With NULL for `name` it is the only program, or else "model". */
pt2kit_status pt2kit_archive_program(const pt2kit_archive* archive, const char* name,
                                     const pt2kit_program** out);
/* Each returns NULL past the last. */
const pt2kit_program* pt2kit_program_at(const pt2kit_archive* archive, size_t index);
const char* pt2kit_extra_file_at(const pt2kit_archive* archive, size_t index);
/* The file's bytes, as a string value. */
pt2kit_status pt2kit_extra_file(const pt2kit_archive* archive, const char* name,
                                pt2kit_value** out);

/* Sessions. They have the same weights, and each has a state of its own. The texts and ports that
 * they return live as long as they do. */

/* The first one reads and checks the weights, so the file must not change until then. */
pt2kit_status pt2kit_session_new(const pt2kit_archive* archive, pt2kit_session** out);
/* The same weights with a copy of the current state. */
pt2kit_status pt2kit_session_fork(const pt2kit_session* session, pt2kit_session** out);
pt2kit_status pt2kit_session_reset(pt2kit_session* session);
void pt2kit_session_free(pt2kit_session* session);
pt2kit_status pt2kit_session_program(const pt2kit_session* session, const char* name,
                                     const pt2kit_program** out);

/* With NULL for `program` it is the only one, or else "model". A NULL input stands for None. */
pt2kit_status pt2kit_run(const pt2kit_session* session, const char* program,
                         pt2kit_value* const* inputs, size_t input_count, pt2kit_value** outputs,
                         size_t output_count);
/* The same by the names of the ports: every input, and the outputs that you want, in any order. */
pt2kit_status pt2kit_run_named(const pt2kit_session* session, const char* program,
                               const char* const* input_names, pt2kit_value* const* inputs,
                               size_t input_count, const char* const* output_names,
                               pt2kit_value** outputs, size_t output_count);

/* Weights. Each list of names gives NULL past the last. A value is the tensor itself, no copy. */

const char* pt2kit_parameter_at(const pt2kit_session* session, size_t index);
pt2kit_status pt2kit_parameter(const pt2kit_session* session, const char* name, pt2kit_value** out);
const char* pt2kit_buffer_at(const pt2kit_session* session, size_t index);
pt2kit_status pt2kit_buffer(const pt2kit_session* session, const char* name, pt2kit_value** out);
/* Whatever a program writes to, even a constant. */
const char* pt2kit_state_at(const pt2kit_session* session, size_t index);
pt2kit_status pt2kit_state(const pt2kit_session* session, const char* name, pt2kit_value** out);

/* Writes the parameters and buffers as safetensors: those of one program, or with NULL of all.
 * State that is not persistent is left out. */
pt2kit_status pt2kit_save_weights(const pt2kit_session* session, const char* path,
                                  const char* program);
/* Overwrites them from such a file, between calls, or changes nothing if it is refused. It reaches
 * every session of the archive, but for the buffers that are state. */
pt2kit_status pt2kit_load_weights(pt2kit_session* session, const char* path, const char* program);

/* Values. A dtype has torch's name: "float32", "float64", "bfloat16", "int64", "uint8", "bool". */

/* A tensor on the caller's row-major memory, which must outlive it and the outputs of its calls.
 * Here and in DLPack, the address must be a multiple of the element's size. */
pt2kit_status pt2kit_from_buffer(void* data, const char* dtype, const int64_t* sizes, size_t rank,
                                 pt2kit_value** out);
/* Each takes over the tensor, and calls its deleter once, even if it refuses it. Strides must not
 * be negative. A tensor that is marked as read-only is copied. */
pt2kit_status pt2kit_from_dlpack(struct DLManagedTensor* tensor, pt2kit_value** out);
pt2kit_status pt2kit_from_dlpack_versioned(struct DLManagedTensorVersioned* tensor,
                                           pt2kit_value** out);
pt2kit_status pt2kit_from_int(int64_t number, pt2kit_value** out);
pt2kit_status pt2kit_from_float(double number, pt2kit_value** out);
pt2kit_status pt2kit_from_bool(int truth, pt2kit_value** out);
pt2kit_status pt2kit_from_string(const char* text, pt2kit_value** out);
void pt2kit_value_free(pt2kit_value* value);

/* "tensor", "int", "float", "bool", "string", "none" or "other". */
const char* pt2kit_kind(const pt2kit_value* value);
/* What these return lives as long as the value. */
pt2kit_status pt2kit_shape(const pt2kit_value* tensor, const char** dtype, const int64_t** sizes,
                           size_t* rank);
pt2kit_status pt2kit_to_string(const pt2kit_value* value, const char** text, size_t* size);
/* Copies the elements to host memory in row-major order. They must be `size` bytes of `dtype`. */
pt2kit_status pt2kit_to_buffer(const pt2kit_value* tensor, const char* dtype, void* data,
                               size_t size);
/* The tensor's own memory. The caller calls the result's deleter. */
pt2kit_status pt2kit_to_dlpack(const pt2kit_value* tensor, struct DLManagedTensor** out);
pt2kit_status pt2kit_to_dlpack_versioned(const pt2kit_value* tensor,
                                         struct DLManagedTensorVersioned** out);
/* It also takes a bool. */
pt2kit_status pt2kit_to_int(const pt2kit_value* value, int64_t* out);
pt2kit_status pt2kit_to_float(const pt2kit_value* value, double* out);
/* A tensor on a device such as "cuda:0". */
pt2kit_status pt2kit_to_device(const pt2kit_value* tensor, const char* device, pt2kit_value** out);

/* Training. */

/* Whether this thread's calls of pt2kit_run record gradients. At first they do not. */
void pt2kit_record_gradients(int is_on);
/* Asks for the gradient of an input. */
pt2kit_status pt2kit_require_gradient(pt2kit_value* tensor);
/* `gradient` is that of the loss with respect to `output`, or NULL if `output` is the loss. */
pt2kit_status pt2kit_backward(const pt2kit_value* output, const pt2kit_value* gradient);
/* The same, but another backward may pass through the call's graph. */
pt2kit_status pt2kit_backward_keeping_graph(const pt2kit_value* output,
                                            const pt2kit_value* gradient);
/* The gradient that has built up, or a none value. The tensor is left without one. */
pt2kit_status pt2kit_take_gradient(pt2kit_value* tensor, pt2kit_value** out);
/* Overwrites a tensor, such as a parameter, with one of the same sizes. A cast that would drop a
 * fraction or an imaginary part, or make a bool of a number, is refused. */
pt2kit_status pt2kit_assign(pt2kit_value* tensor, const pt2kit_value* source);

#ifdef __cplusplus
}
#endif
#endif
