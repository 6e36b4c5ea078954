/* Runs the model of docs/cpp.md from plain C.
 *
 *   run model.pt2
 */
#include <pt2kit/pt2kit.h>
#include <stdio.h>

int main(int count, char** arguments) {
  float x[2][4] = {{1, 2, 3, 4}, {5, 6, 7, 8}}, y[2][1];
  const int64_t sizes[] = {2, 4};
  pt2kit_archive* archive = NULL;
  pt2kit_session* session = NULL;
  pt2kit_value *input = NULL, *output = NULL;

  const int failed = pt2kit_open(count > 1 ? arguments[1] : "model.pt2", NULL, &archive) ||
                     pt2kit_session_new(archive, &session) ||
                     pt2kit_from_buffer(x, "float32", sizes, 2, &input) ||
                     pt2kit_run(session, NULL, &input, 1, &output, 1) ||
                     pt2kit_to_buffer(output, "float32", y, sizeof y);
  if (failed) {
    fprintf(stderr, "%s\n", pt2kit_last_error());
  } else {
    printf("%.9g %.9g\n", y[0][0], y[1][0]);
  }

  pt2kit_value_free(output);
  pt2kit_value_free(input);
  pt2kit_session_free(session);
  pt2kit_archive_free(archive);
  return failed;
}
