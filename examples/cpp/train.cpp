// Runs the model of docs/cpp.md, and trains it to add its four inputs.
//
//   train model.pt2
#include <ATen/ATen.h>
#include <pt2kit/pt2kit.hpp>

#include <iostream>

int main(int count, char** arguments) try {
  const pt2kit::Session model = pt2kit::load(count > 1 ? arguments[1] : "model.pt2");
  for (const pt2kit::Port& input : model.program().inputs) {
    std::cout << input.name << ": " << input.description << "\n";
  }

  const at::Tensor x = at::linspace(-1, 1, 64).view({16, 4}), wanted = x.sum(1, true);
  for (int step = 0; step <= 100; ++step) {
    const at::Tensor loss = at::mse_loss(model.run({x})[0].toTensor(), wanted);
    if (step % 50 == 0) std::cout << "loss " << loss.item<float>() << "\n";
    loss.backward();
    const at::NoGradGuard no_gradients;
    for (const at::Tensor& parameter : model.parameters()) {
      parameter.sub_(parameter.grad(), 0.05);
      parameter.grad().zero_();
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
