/* Trains the model of docs/cpp.md to add its four inputs, from plain C, and keeps the result.
 *
 *   train_c model.pt2 trained.safetensors
 *   pt2kit weights replace model.pt2 trained.safetensors -o trained.pt2
 */
#include <pt2kit/pt2kit.h>
#include <stdio.h>
#include <stdlib.h>

enum { rows = 16, columns = 4 };

static void check(pt2kit_status status) {
  if (status == PT2KIT_OK) return;
  fprintf(stderr, "%s\n", pt2kit_last_error());
  exit(1);
}

/* One step of gradient descent on one parameter. */
static void descend(const pt2kit_session* session, const char* name, float rate) {
  pt2kit_value *parameter, *gradient, *updated;
  const int64_t* sizes;
  size_t rank, count = 1;
  check(pt2kit_parameter(session, name, &parameter));
  check(pt2kit_take_gradient(parameter, &gradient));
  check(pt2kit_shape(parameter, NULL, &sizes, &rank));
  for (size_t dim = 0; dim < rank; ++dim) count *= sizes[dim];

  float *values = malloc(count * sizeof(float)), *slopes = malloc(count * sizeof(float));
  check(pt2kit_to_buffer(parameter, "float32", values, count * sizeof(float)));
  check(pt2kit_to_buffer(gradient, "float32", slopes, count * sizeof(float)));
  for (size_t at = 0; at < count; ++at) values[at] -= rate * slopes[at];
  check(pt2kit_from_buffer(values, "float32", sizes, rank, &updated));
  check(pt2kit_assign(parameter, updated));

  pt2kit_value_free(updated);
  pt2kit_value_free(gradient);
  pt2kit_value_free(parameter);
  free(slopes);
  free(values);
}

int main(int count, char** arguments) {
  float x[rows][columns], wanted[rows] = {0}, y[rows], slopes[rows];
  for (int at = 0; at < rows * columns; ++at) {
    x[at / columns][at % columns] = 2.0f * at / (rows * columns - 1) - 1;
    wanted[at / columns] += x[at / columns][at % columns];
  }
  pt2kit_archive* archive;
  pt2kit_session* session;
  pt2kit_value *input, *output, *gradient;
  check(pt2kit_open(count > 1 ? arguments[1] : "model.pt2", NULL, &archive));
  check(pt2kit_session_new(archive, &session));
  check(pt2kit_from_buffer(x, "float32", (int64_t[]){rows, columns}, 2, &input));
  check(pt2kit_from_buffer(slopes, "float32", (int64_t[]){rows, 1}, 2, &gradient));

  pt2kit_record_gradients(1);
  for (int step = 0; step <= 100; ++step) {
    check(pt2kit_run(session, NULL, &input, 1, &output, 1));
    check(pt2kit_to_buffer(output, "float32", y, sizeof y));
    float loss = 0; /* The mean squared error, and its slope along each output. */
    for (int row = 0; row < rows; ++row) {
      loss += (y[row] - wanted[row]) * (y[row] - wanted[row]) / rows;
      slopes[row] = 2 * (y[row] - wanted[row]) / rows;
    }
    if (step % 50 == 0) printf("loss %g\n", loss);
    check(pt2kit_backward(output, gradient));
    pt2kit_value_free(output);
    const char* name;
    for (size_t at = 0; (name = pt2kit_parameter_at(session, at)); ++at)
      descend(session, name, 0.05f);
  }
  check(pt2kit_save_weights(session, count > 2 ? arguments[2] : "trained.safetensors", NULL));

  pt2kit_value_free(gradient);
  pt2kit_value_free(input);
  pt2kit_session_free(session);
  pt2kit_archive_free(archive);
  return 0;
}
