#include "kernels/cpu/gemm.h"

#include <algorithm>
#include <array>

#include "kernels/activation.h"
#include "tensor/dtype.h"

namespace expertd::cpu {
namespace {

// A task is this many rows by this many panels: the rows stay in L2 while the panels pass by.
constexpr int kRowsPerTask = kMaxRows;
constexpr int kPanelsPerTask = 4;

struct Task {
  const PackedMatrix* matrix;
  int first_row;
  int rows;
  int first_panel;
};

// From one row's sums for one panel to its outputs.
void Finish(const GemmJob& job, const PackedMatrix& matrix, std::span<float> sums, float weight,
            const float* biases, std::span<float> out) {
  const std::size_t lanes = sums.size() / 2;
  for (int half = 0; half < 2; ++half) {
    const float factor = weight * matrix.tensor_scale(half);
    for (std::size_t i = half * lanes; i < (half + 1) * lanes; ++i)
      sums[i] = sums[i] * factor + biases[i];
  }
  if (job.activation == nullptr) {
    std::ranges::copy(sums, out.begin());
  } else {
    WithFunction(job.activation->function, [&](auto function) {
      for (std::size_t i = 0; i < out.size(); ++i) {
        const float up = job.activation->gated ? sums[out.size() + i] : 1;
        out[i] = Activate<function()>(*job.activation, sums[i], up);
      }
    });
  }
  RoundTo(job.rounding, out);
}

void RunTask(const GemmJob& job, const Task& task) {
  const PackedMatrix& matrix = *task.matrix;
  std::array<const float*, kRowsPerTask> inputs;
  for (int r = 0, row = task.first_row; r < task.rows; ++r, ++row) {
    inputs[r] = job.input[job.input_of_row.empty() ? row : job.input_of_row[row]].data();
  }
  const std::size_t width = PanelWidth();
  const std::size_t outputs = matrix.outputs_per_panel();
  std::array<float, std::size_t{kRowsPerTask} * kMaxPanelWidth> sums;
  const int end = std::min(task.first_panel + kPanelsPerTask, matrix.panels());
  for (int first = task.first_panel, count = 0; first < end; first += count) {
    // Plain weights are bound by memory, which is read fastest as one stream.
    const bool lone_row = task.rows == 1 && matrix.panel(first).type.encoding.quantized();
    count = lone_row && end - first >= kPanelsForOneRow ? kPanelsForOneRow : 1;
    std::array<Panel, kPanelsForOneRow> panels;
    for (int i = 0; i < count; ++i) panels[i] = matrix.panel(first + i);
    MultiplyPanels(std::span(panels).first(count), std::span(inputs).first(task.rows), sums.data());
    float* row_sums = sums.data();
    for (int p = first; p < first + count; ++p) {
      for (int row = task.first_row; row < task.first_row + task.rows; ++row, row_sums += width) {
        Finish(job, matrix, {row_sums, width}, job.row_weights.empty() ? 1 : job.row_weights[row],
               matrix.biases(p), {job.output[row].data() + p * outputs, outputs});
      }
    }
  }
}

}  // namespace

void RunGemm(const GemmJob& job, int threads) {
  std::vector<Task> tasks;
  for (std::size_t m = 0; m < job.matrices.size(); ++m) {
    const int end = job.first_row[m + 1];
    for (int row = job.first_row[m]; row < end; row += kRowsPerTask) {
      for (int panel = 0; panel < job.matrices[m].panels(); panel += kPanelsPerTask) {
        tasks.push_back({&job.matrices[m], row, std::min(kRowsPerTask, end - row), panel});
      }
    }
  }
#pragma omp parallel for num_threads(threads) schedule(guided)
  for (const Task& task : tasks) RunTask(job, task);
}

}  // namespace expertd::cpu
