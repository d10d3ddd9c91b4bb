// Each kernel of training, on sizes that leave partial vectors. tests/kernels/test_ops.py sees that none is left out.

#include <deque>

#include "../../custom_ops/attention_shape.h"
#include "../../custom_ops/packed.h"
#include "../../custom_ops/random.h"
#include "check.h"

namespace {

constexpr Index kRows = 53, kHeads = 3, kHeadSize = 22, kColumns = kHeads * kHeadSize, kOutputs = 101, kSize = kRows * kColumns;

// Runs kernels of one build, and keeps every tensor that they may have written.
class Run {
 public:
  Run(const Build& build, Type type, const MicroKernel* kernel) : build_(build), type_(type), kernel_(kernel) {
    for (Index row = 0; row < kRows; ++row) keys_.push_back(row * 2654435761u), indices_.push_back(row * 7 % 11);
    dropout_ = {keys_.data(), 1, 1 << 22, 4. / 3};
  }

  void elementwise() {
    const float *const bias = floats(kColumns), *const gamma = floats(kColumns), *const table = floats(11 * kColumns);
    const void *const x = typed(2 * kSize), *const grad = typed(kSize);
    for (Index kind = 0; kind < 6; ++kind) {
      call("bias_activation", type_, kRows, kColumns, kind, 0.1, x, bias, typed(kSize));
      call("bias_activation_backward", type_, kRows, kColumns, kind, 0.1, x, bias, grad, typed(kSize), floats(kColumns));
      call("gated_activation", type_, kRows, kColumns, kind, 0.1, x, typed(kSize));
      call("gated_activation_backward", type_, kRows, kColumns, kind, 0.1, x, grad, typed(2 * kSize));
    }
    call("dropout", type_, kRows, kColumns, &dropout_, x, typed(kSize));
    call("add_column_sums", type_, kRows, kColumns, x, floats(kColumns));
    void* const normalised = typed(kSize);
    float *const inverse_stds = floats(kRows), *const losses = floats(3 * kRows);
    call("add_norm", type_, type_, kRows, kColumns, 1e-5, &dropout_, x, bias, grad, gamma, bias, typed(kSize), normalised,
         inverse_stds);
    void* const grads[] = {typed(kSize), typed(kSize), floats(kColumns), floats(kColumns), floats(kColumns)};
    call("add_norm_backward", type_, type_, kRows, kColumns, &dropout_, grad, normalised, inverse_stds, gamma, grads[0],
         grads[1], grads[2], grads[3], grads[4]);
    const int64_t* const indices = indices_.data();
    call("embed", type_, kRows, kColumns, 1, &table, &indices, typed(kSize));
    call("embed_backward", type_, kRows, kColumns, indices, grad, floats(11 * kColumns));
    call("rotary", type_, kRows, 1, kHeadSize, 1., indices, table, x, typed(kSize));
    call("cross_entropy", type_, kRows, kColumns, x, indices, losses);
    call("cross_entropy_backward", type_, kRows, kColumns, 1., indices, losses + 2 * kRows, typed(kSize));
  }

  void optimizers() {
    struct {
      double settings[10];
      int64_t key;
    } step{{0.1, 0.5, 0.9, 0.99, 0.1, 0.01, 0.01, 0.1, 0.01, 0}, 5};
    for (const double most_norm : {0., 10.}) {  // Adam, and then LAMB
      step.settings[9] = most_norm;
      float *const weight = floats(kSize), *const squares = floats(kSize, 0);
      Values grad = noise(kSize, 1);
      call("adam_step", kSize, nullptr, type_, kFloat32, &step, weight, grad.data(), typed(kSize), squares);
      grad = noise(kSize, 2);
      call("sgd_step", kSize, &step, weight, grad.data(), floats(kSize));
    }
    double norm;
    const int64_t indices[] = {0, 2, kRows - 1}, done[kRows] = {1};
    const struct {
      Index count, width;
      const int64_t* indices;
    } rows{3, kColumns, indices};
    call("decay_rows", &rows, done, Index{3}, floats(3), 0.1, floats(kSize));
    call("squared_norm", kSize, &rows, floats(kSize), &norm);
    *floats(1) = norm;
  }

  void attention() {
    const int64_t offsets[] = {0, 1, 3, kRows};
    for (const Index window : {-1, 5}) {
      for (const RelativeKind kind : {kNotRelative, kernel_->operands == kFloats ? kRelativeProducts : kRelativeBias}) {
        const Index groups = 2, reach = kRows - 4, size = (2 * reach + 1) * (kind == kRelativeBias ? kHeads : 3 * kColumns);
        const Attention shape{3, kHeads, kHeadSize, kernel_, window, offsets, kind, reach, typed(size)};
        const void *const qkv = typed(3 * kSize), *const grad = typed(kSize);
        float* const log_sums = floats(kRows * kHeads);
        call("attention", type_, &shape, groups, &dropout_, qkv, typed(kSize), log_sums);
        call("attention_backward", type_, &shape, groups, &dropout_, qkv, log_sums, grad, typed(3 * kSize),
             floats(groups * size));
      }
    }
  }

  void products() {
    const bool int8 = kernel_->precision() == kInt8Words;
    const Index width = round_up(kColumns, kGroup), padded = round_up(kOutputs, kGroup);
    Values panels(2 * width * padded), sums(width + padded), scales(kOutputs), row_scales(kRows);
    const Packed forward{int8 ? width : kColumns, kOutputs, kernel_, panels.data(), sums.data(), scales.data()};
    const Packed backward{kOutputs, kColumns, kernel_, panels.data() + width * padded, sums.data() + padded, scales.data()};
    call("pack_weight", kColumns, floats(kOutputs * kColumns), &forward, &backward);
    const void *const x = typed(kSize), *const grad = typed(kRows * kOutputs);
    const float* const bias = floats(kOutputs);
    std::vector<uint8_t> bytes(kRows * width), slopes(kSize);
    if (int8) {
      call("round_rows", type_, kRows, kColumns, kernel_->left_offset, x, bytes.data(), row_scales.data());
      call("int8_product", type_, kRows, bytes.data(), row_scales.data(), &forward, bias, typed(kRows * kOutputs));
      call("round_activated_rows", type_, kRows, kColumns, 1, 0., kernel_->left_offset, x, bias, bytes.data(),
           row_scales.data(), slopes.data());
      call("int8_input_gradient", type_, kRows, grad, &backward, slopes.data(), typed(kSize));
    } else {
      call("float_product", type_, kRows, x, &forward, bias, typed(kRows * kOutputs));
      call("float_product", type_, kRows, grad, &backward, nullptr, typed(kSize));
    }
    call("weight_gradient", type_, kernel_, kRows, kOutputs, kColumns, grad, int8 ? bytes.data() : x,
         int8 ? row_scales.data() : nullptr, floats(kOutputs * kColumns));
  }

  // The tensors were made in the same order, from the same seeds.
  void expect_like(const Run& other, double tolerance) const {
    for (size_t at = 0; at < tensors_.size(); ++at) {
      const std::string what = tensors_[at].first_user + " with " + kernel_->name + (type_ == kFloat32 ? "" : " on bf16");
      expect_close(what, tensors_[at].values(), other.tensors_[at].values(), tolerance);
    }
  }

 private:
  struct Tensor {
    Values floats;
    std::vector<uint16_t> halves;
    std::string first_user;

    Values values() const {
      Values all = floats;
      for (const uint16_t half : halves) all.push_back(from_bf16(half));
      return all;
    }
  };

  float* floats(Index count, float size = 2) {
    return tensors_.emplace_back(Tensor{noise(count, tensors_.size(), size), {}, ""}).floats.data();
  }

  void* typed(Index count) {
    if (type_ == kFloat32) return floats(count);
    Tensor& tensor = tensors_.emplace_back();
    for (const float value : noise(count, tensors_.size(), 2)) tensor.halves.push_back(bits_of(value) >> 16);
    return tensor.halves.data();
  }

  template <class... Arguments>
  void call(const char* name, Arguments... arguments) {
    for (Tensor& tensor : tensors_) tensor.first_user = tensor.first_user.empty() ? name : tensor.first_user;
    build_.call(name, arguments...);
  }

  const Build& build_;
  const Type type_;
  const MicroKernel* const kernel_;
  std::deque<Tensor> tensors_;
  std::vector<uint32_t> keys_;
  std::vector<int64_t> indices_;
  Dropout dropout_;
};

}  // namespace

void check_training(const Build& build, const Build& portable) {
  for (const MicroKernel* kernel : build.table()) {
    if (kernel->operands == kInt16s || kernel->operands == kGroupedBytes) continue;  // These are the engine's alone.
    for (const Type type : {kFloat32, kBFloat16}) {
      Run ours(build, type, kernel), right(portable, type, definition_of(*kernel));
      for (Run* run : {&ours, &right}) {
        run->products();
        if (kernel->operands <= kBFloat16s && !kernel->pack) run->attention();
        if (kernel->operands == kFloats) run->elementwise(), run->optimizers();
      }
      ours.expect_like(right, type == kFloat32 && kernel->operands == kFloats ? 1e-5 : 2e-3);
    }
  }
}
