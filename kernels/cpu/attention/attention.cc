#include "kernels/cpu/attention/attention.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <memory>
#include <vector>

#include "kernels/cpu/attention/loops.h"
#include "kernels/cpu/attention/masks.h"
#include "kernels/cpu/parallel.h"
#include "kernels/cpu/product/product.h"

namespace paddle_ext::cpu {
namespace {

using attention::Backward;
using attention::Heads;
using attention::Problem;
using attention::Rows;

// Uninitialised, and aligned to a cache line.
class Floats {
 public:
  explicit Floats(int64_t size) : lines_(new Line[(size + 15) / 16]) {}
  float* data() const { return reinterpret_cast<float*>(lines_.get()); }

 private:
  struct alignas(64) Line {};
  std::unique_ptr<Line[]> lines_;  // NOLINT(modernize-avoid-c-arrays)
};

// One thread's view of a head: its keys and values as floats, and the weights of one tile.
class Head {
 public:
  Head(const Problem& problem, const AttentionMasks& masks, Machine machine)
      : problem_(problem),
        masks_(masks),
        loops_(AttentionLoopsOf(machine.vector_level)),
        stride_((problem.k.length + 15) / 16 * 16 | 16),
        q_(kTileQueries * problem.q.size),
        k_(problem.k.length * problem.k.size),
        v_(problem.k.length * problem.v.size),
        weights_(kTileQueries * stride_),
        bias_(problem.k.length),
        result_(kTileQueries * std::max(problem.q.size, problem.v.size)) {
    runs_.reserve(masks.MostRuns());
  }

  // `index` counts the heads of q in all batch items.
  void Select(int64_t index) {
    const bool is_loaded = index_ >= 0 && index / problem_.group() == index_ / problem_.group();
    index_ = index;
    slice_ = problem_.mask.SliceOf(item(), head());
    if (is_loaded) return;
    k_squares_ = loops_.load(k_.data(), problem_.k.Of(item(), head() / problem_.group()), 1);
    v_squares_ = loops_.load(v_.data(), problem_.v.Of(item(), head() / problem_.group()), 1);
  }

  void Forward(int64_t tile, const Heads& out) {
    SetTile(tile);
    Weigh(v_squares_);
    Drop(weights_.data(), /*is_gradient=*/false);
    Mix(weights_.data(), v(), TileOf(out), 1);
  }

 protected:
  int64_t item() const { return index_ / problem_.q.heads; }
  int64_t head() const { return index_ % problem_.q.heads; }
  Matrix<float> k() const { return {k_.data(), problem_.k.size}; }
  Matrix<float> v() const { return {v_.data(), problem_.v.size}; }
  Rows TileOf(const Heads& x) const { return x.Of(item(), head()).Part(first_, queries_); }

  void SetTile(int64_t tile) {
    first_ = tile * kTileQueries;
    queries_ = std::min(kTileQueries, problem_.q.length - first_);
  }

  // Computes the tile's softmax. `partners` is the squared length of what the weights will
  // multiply. If that or a score is huge or not finite, even a masked key shows in the result, so
  // none is left out.
  void Weigh(float partners) {
    const float q_squares = loops_.load(q_.data(), TileOf(problem_.q), problem_.scale);
    const bool tame = std::max({q_squares, k_squares_, partners}) < 1e20F;
    const float bound = tame ? std::sqrt(q_squares) * std::sqrt(k_squares_) : INFINITY;
    masks_.FindRuns(slice_, first_ / kTileQueries, bound, &runs_);
    keys_ = {runs_.front().begin, runs_.back().end};
    Score({q_.data(), problem_.q.size}, k(), weights_.data());
    for (int64_t i = 0; i < queries_; ++i) {
      float* row = weights_.data() + i * stride_;
      masks_.Fill(slice_, first_ + i, keys_, problem_.masked_score, row);
      const float* bias = masks_.Added(slice_, first_ + i, keys_, bias_.data());
      if (!loops_.softmax(row, bias, keys_.size())) problem_.irregular_softmax(row, keys_.size());
    }
  }

  // tile = by_query * by_key^T, with zeros between the runs.
  void Score(Matrix<float> by_query, Matrix<float> by_key, float* tile) const {
    int64_t done = keys_.begin;
    for (const Keys run : runs_) {
      float* to = tile + (run.begin - keys_.begin);
      for (int64_t i = 0; done < run.begin && i < queries_; ++i) {
        std::fill(to + i * stride_ - (run.begin - done), to + i * stride_, 0);
      }
      Multiply(1, {queries_, run.size(), by_key.stride}, by_query, From(by_key, run).Transposed(),
               to, stride_);
      done = run.end;
    }
  }

  // to = factor * tile * by_key
  void Mix(const float* tile, Matrix<float> by_key, const Rows& to, float factor) const {
    for (const Keys run : runs_) {
      Multiply<float>(1, {queries_, to.size, run.size()}, Columns(tile, run), From(by_key, run),
                      result_.data(), to.size, 1, run.begin == keys_.begin ? 0 : 1);
    }
    loops_.store(to, result_.data(), factor);
  }

  void Drop(float* tile, bool is_gradient) const {
    if (problem_.kept == nullptr) return;
    const int64_t bytes = (problem_.k.length + 7) / 8;
    const uint8_t* kept =
        problem_.kept + (index_ * problem_.q.length + first_) * bytes + keys_.begin / 8;
    const float factor = problem_.keep > 0 ? 1 / problem_.keep : 0;
    for (int64_t i = 0; i < queries_; ++i) {
      loops_.drop(tile + i * stride_, kept + i * bytes, keys_.size(), factor, is_gradient);
    }
  }

  Matrix<float> Columns(const float* tile, Keys run) const {
    return {tile + (run.begin - keys_.begin), stride_};
  }
  static Matrix<float> From(Matrix<float> by_key, Keys run) {
    return {by_key.data + run.begin * by_key.stride, by_key.stride};
  }

  const Problem& problem_;
  const AttentionMasks& masks_;
  const AttentionLoops& loops_;
  int64_t stride_;  // of a tile. An odd number of cache lines spreads a column over the cache
  Floats q_;        // the tile's, scaled
  Floats k_;
  Floats v_;
  Floats weights_;
  Floats bias_;
  Floats result_;
  int64_t index_ = -1;
  int64_t slice_ = 0;
  float k_squares_ = 0;
  float v_squares_ = 0;
  int64_t first_ = 0;
  int64_t queries_ = 0;
  std::vector<Keys> runs_;
  Keys keys_{};  // from the first run to the last. A tile's rows hold these
};

// The gradients of one head's keys, and then of its values.
int64_t SumsSize(const Problem& problem) {
  return problem.k.length * (problem.k.size + problem.v.size);
}

void StoreSums(const Backward& problem, int64_t index, const float* sums, Machine machine) {
  const auto store = [&](const Heads& to, const float* from) {
    if (to.span.size == 0) return;
    AttentionLoopsOf(machine.vector_level)
        .store(to.Of(index / to.heads, index % to.heads), from, 1);
  };
  store(problem.k_grad, sums);
  store(problem.v_grad, sums + problem.k.length * problem.k.size);
}

class HeadGradient : public Head {
 public:
  HeadGradient(const Backward& problem, const AttentionMasks& masks, Machine machine)
      : Head(problem, masks, machine),
        backward_(problem),
        out_grad_(kTileQueries * problem.v.size),
        gradient_(kTileQueries * stride_) {}

  // For every `step`-th tile, stores the gradient of q and adds up the others in `sums`.
  void Run(int64_t first_tile, int64_t step, float* sums) {
    std::fill_n(sums, SumsSize(problem_), 0);
    for (int64_t tile = first_tile; tile < TileCount(problem_.q.length); tile += step) {
      SetTile(tile);
      Weigh(std::max(v_squares_, loops_.load(out_grad_.data(), TileOf(backward_.out_grad), 1)));
      if (backward_.q_grad.span.size > 0 || backward_.k_grad.span.size > 0) ThroughScores(sums);
      if (backward_.v_grad.span.size == 0) continue;
      Drop(weights_.data(), /*is_gradient=*/false);
      Gather(weights_.data(), out_grad(), sums + problem_.k.length * problem_.k.size);
    }
  }

 private:
  Matrix<float> out_grad() const { return {out_grad_.data(), problem_.v.size}; }

  void ThroughScores(float* k_sums) {
    float* gradient = gradient_.data();
    Score(out_grad(), v(), gradient);
    Drop(gradient, /*is_gradient=*/true);
    for (int64_t i = 0; i < queries_; ++i) {
      loops_.softmax_grad(gradient + i * stride_, weights_.data() + i * stride_, keys_.size());
      masks_.Fill(slice_, first_ + i, keys_, 0, gradient + i * stride_);
    }
    if (backward_.q_grad.span.size > 0)
      Mix(gradient, k(), TileOf(backward_.q_grad), problem_.scale);
    if (backward_.k_grad.span.size > 0) Gather(gradient, {q_.data(), problem_.q.size}, k_sums);
  }

  // by_key += tile^T * by_query
  void Gather(const float* tile, Matrix<float> by_query, float* by_key) const {
    const int64_t size = by_query.stride;
    for (const Keys run : runs_) {
      Multiply<float>(1, {run.size(), size, queries_}, Columns(tile, run).Transposed(), by_query,
                      by_key + run.begin * size, size, 1, 1);
    }
  }

  const Backward& backward_;
  Floats out_grad_;
  Floats gradient_;
};

// Calls body(worker, thread, i) for i in [0, count). Masks make the work uneven, so each thread
// takes the next piece when it is free.
template <typename Worker, typename Whole, typename Body>
void Share(const Whole& problem, Machine machine, int64_t count, const Body& body) {
  RequireProducts();
  const AttentionMasks masks(problem, machine);
  const int64_t threads = std::min<int64_t>(machine.threads, count);
  std::vector<std::unique_ptr<Worker>> workers(threads);
  for (auto& worker : workers) worker = std::make_unique<Worker>(problem, masks, machine);
  std::atomic<int64_t> next = 0;
  ParallelFor(machine.threads, threads, [&](int64_t thread) {
    for (int64_t i = next++; i < count; i = next++) body(*workers[thread], thread, i);
  });
}

}  // namespace

void Attend(const attention::Forward& problem, Machine machine) {
  const int64_t heads = problem.batch * problem.q.heads;
  const int64_t tiles = TileCount(problem.q.length);
  // With fewer heads than threads, several threads share each.
  const int64_t parts = std::min(tiles, (machine.threads + heads - 1) / heads);
  Share<Head>(problem, machine, heads * parts, [&](Head& head, int64_t /*thread*/, int64_t i) {
    head.Select(i / parts);
    for (int64_t tile = i % parts; tile < tiles; tile += parts) head.Forward(tile, problem.out);
  });
}

void Attend(const Backward& problem, Machine machine) {
  const int64_t heads = problem.batch * problem.q.heads;
  // A few long heads are cut into parts. Their number decides the order of the sums, so it must
  // not depend on the threads.
  const int64_t parts = std::max<int64_t>(1, std::min(8 / heads, TileCount(problem.q.length) / 4));
  const int64_t count = heads * parts;
  const int64_t sharing = problem.group() * parts;
  const int64_t size = SumsSize(problem);
  // Pieces that share their keys keep their sums, to add them in a fixed order.
  const Floats sums(size * (sharing > 1 ? count : std::min<int64_t>(count, machine.threads)));
  Share<HeadGradient>(problem, machine, count, [&](HeadGradient& head, int64_t thread, int64_t i) {
    float* own = sums.data() + (sharing > 1 ? i : thread) * size;
    head.Select(i / parts);
    head.Run(i % parts, parts, own);
    if (sharing == 1) StoreSums(problem, i, own, machine);
  });
  if (sharing == 1) return;
  ParallelFor(machine.threads, count / sharing, [&](int64_t i) {
    float* total = sums.data() + i * sharing * size;
    for (int64_t other = 1; other < sharing; ++other) {
      machine.loops().add({total, size, Element::kFloat32},
                          {total + other * size, size, Element::kFloat32});
    }
    StoreSums(problem, i, total, machine);
  });
}

}  // namespace paddle_ext::cpu
