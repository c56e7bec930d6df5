// Causal attention with grouped queries, on the GPU if there is one, checked against float64 on the CPU.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <random>
#include <sumexp/sumexp.hpp>
#include <vector>

namespace {

using sumexp::Tensor;

constexpr int kGroups = 4;
constexpr int kHeadsPerGroup = 3;
constexpr int kTokens = 96;
constexpr int kWidth = 64;

// k and v have one head for each group, which matmul broadcasts without a copy.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v) {
  const Tensor scores = sumexp::matmul(q, k.transpose());
  return sumexp::matmul(sumexp::softmax(scores, {.temperature = std::sqrt(kWidth), .causal = true}), v);
}

// One query, from the definition.
std::vector<double> exact_row(const Tensor& q, const Tensor& k, const Tensor& v, int keys) {
  const auto query = sumexp::to_vector<double>(q);
  const auto key = sumexp::to_vector<double>(k);
  const auto value = sumexp::to_vector<double>(v);
  std::vector<double> row(kWidth);
  double total = 0;
  for (int j = 0; j < keys; ++j) {
    double score = 0;
    for (int d = 0; d < kWidth; ++d) score += query[d] * key[j * kWidth + d];
    const double weight = std::exp(score / std::sqrt(kWidth));
    total += weight;
    for (int d = 0; d < kWidth; ++d) row[d] += weight * value[j * kWidth + d];
  }
  for (double& each : row) each /= total;
  return row;
}

double largest_error(sumexp::Device device) {
  std::mt19937 random(std::random_device{}());
  const auto normal = [&](int heads) {
    Tensor x = sumexp::empty({kGroups, heads, kTokens, kWidth});
    std::generate_n(static_cast<float*>(x.data()), x.size(), [&] { return std::normal_distribution<float>()(random); });
    return x;
  };
  const Tensor q = normal(kHeadsPerGroup);
  const Tensor k = normal(1);
  const Tensor v = normal(1);
  const auto result =
      sumexp::to_vector<double>(attention(to_device(q, device), to_device(k, device), to_device(v, device)));

  double error = 0;
  const Tensor queries = reshape(q, {-1, kWidth});
  for (int row = 0; row < queries.shape()[0]; ++row) {
    const int group = row / (kHeadsPerGroup * kTokens);
    const auto exact = exact_row(queries.select(0, row), k.select(0, group), v.select(0, group), row % kTokens + 1);
    for (int d = 0; d < kWidth; ++d) error = std::max(std::abs(result[row * kWidth + d] - exact[d]), error);
  }
  return std::ranges::all_of(result, [](double each) { return std::isfinite(each); }) ? error : INFINITY;
}

}  // namespace

int main() try {
  const sumexp::Device device = sumexp::cuda_device_count() > 0 ? sumexp::cuda() : sumexp::cpu();
  const double error = largest_error(device);
  std::cout << "attention on " << device << ": largest error against float64 is " << error << '\n';
  return error < 1e-5 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
