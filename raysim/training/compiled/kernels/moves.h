// Copies and sums between any positions of two maps, or of a map and a flat vector.
#pragma once
#include "kernel.h"

// Some consecutive lanes of consecutive rows, which are scaled and then written or added to as many others.
struct LaneRun {
  const real* source;
  Index source_stride;
  real* target;
  Index target_stride;
  Index rows;
  int lanes;
  real scale;
  bool accumulates;
};

// Moves a run of WIDTH to 2·WIDTH lanes as two pieces, which may overlap. So it touches no other lane.
template <int WIDTH>
INLINE void move_two_pieces(const LaneRun run) {
  const int second = run.lanes - WIDTH;
  for (Index row = 0; row < run.rows; row++) {
    const real* source = run.source + row * run.source_stride;
    real* target = run.target + row * run.target_stride;
    real pieces[2][WIDTH];
    for (int i = 0; i < WIDTH; i++) pieces[0][i] = source[i] * run.scale;
    for (int i = 0; i < WIDTH; i++) pieces[1][i] = source[second + i] * run.scale;
    if (run.accumulates) {
      for (int i = 0; i < WIDTH; i++) pieces[0][i] += target[i];
      for (int i = 0; i < WIDTH; i++) pieces[1][i] += target[second + i];
    }
    __builtin_memcpy(target, pieces[0], sizeof pieces[0]);
    __builtin_memcpy(target + second, pieces[1], sizeof pieces[1]);
  }
}

INLINE void move_lanes(const LaneRun run) {
  if (run.lanes == BLOCK) {
    for (Index row = 0; row < run.rows; row++) {
      UNROLLED for (int lane = 0; lane < BLOCK; lane += LANES) {
        real* target = run.target + row * run.target_stride + lane;
        Vector values = load(run.source + row * run.source_stride + lane) * run.scale;
        store(target, run.accumulates ? load(target) + values : values);
      }
    }
  } else if (run.lanes >= 8) {
    move_two_pieces<8>(run);
  } else if (run.lanes >= 4) {
    move_two_pieces<4>(run);
  } else {
    for (int lane = 0; lane < run.lanes; lane++) {
      _Pragma("GCC unroll 4") for (Index row = 0; row < run.rows; row++) {
        real* target = run.target + row * run.target_stride + lane;
        real value = run.source[row * run.source_stride + lane] * run.scale;
        *target = run.accumulates ? *target + value : value;
      }
    }
  }
}

struct CopyChannelsArguments {
  Map source;
  Map target;
  Index source_channel;
  Index target_channel;
  Index channels;
  Index clears_last_block;  // of the target, first, for the zeros past its last channel
};

// Copies consecutive channels from one map to another with the same rows. A concatenation needs this for the parts
// that do not fill whole blocks.
KERNEL(copy_channels, CopyChannelsArguments) {
  const Index rows = args.target.rows();
  if (args.clears_last_block) {
    fill_zeros(args.target.row(args.target.blocks - 1, 0), rows * BLOCK);
  }
  for (Index done = 0; done < args.channels;) {
    const Index from = args.source_channel + done;
    const Index to = args.target_channel + done;
    const int lanes = min(args.channels - done, min(BLOCK - from % BLOCK, BLOCK - to % BLOCK));
    const real* source = args.source.row(from / BLOCK, 0) + from % BLOCK;
    real* target = args.target.row(to / BLOCK, 0) + to % BLOCK;
    move_lanes({source, BLOCK, target, BLOCK, rows, lanes, 1, false});
    done += lanes;
  }
}

// A feature map, or a flat vector that is the same for all examples, whose strides are then zero.
struct Strided {
  real* values;
  Index block_stride;
  Index pixel_stride;
  Index example_stride;
};

// Where a value lies for the first example. In a flat vector, `lane` is its offset.
struct Position {
  int block;
  int pixel;
  int lane;

  real* locate(const Strided& array) const {
    return array.values + block * array.block_stride + pixel * array.pixel_stride + lane;
  }
};

// Consecutive lanes of a map, and the values that they are paired with. `tabulate_moves` in moves.py makes these.
struct Move {
  Position near;
  Position far;
  int lanes;
  int far_step;  // 1, or 0 if all the lanes are paired with one value
};

// BLOCK rows of each map, where lane j of near row i is paired with lane i of far row j, as in an MLP-Mixer.
struct Transposition {
  Position near[BLOCK];
  Position far[BLOCK];
};

struct MoveArguments {
  Strided near;
  Strided far;
  Index statistic_offset;  // where `far` begins among the step's statistics, if its `values` are null
  const Move* moves;
  Index move_count;
  const Transposition* transpositions;
  Index transposition_count;
  Index examples;
  Index writes_far;  // otherwise it writes `near`
  Index accumulates;
  double scale;
  Index is_parameter_gradient;  // the step's `gradient_weight` is then the scale
};

// Writes or adds one value of each source row to all the lanes of a run.
INLINE void broadcast_lane(LaneRun run) {
  if (run.lanes < BLOCK) {
    const int lanes = run.lanes;
    run.lanes = 1;
    for (int lane = 0; lane < lanes; lane++, run.target++) {
      move_lanes(run);
    }
    return;
  }
  for (Index row = 0; row < run.rows; row++) {
    const Vector value = broadcast(run.source[row * run.source_stride] * run.scale);
    UNROLLED for (int lane = 0; lane < BLOCK; lane += LANES) {
      real* target = run.target + row * run.target_stride + lane;
      store(target, run.accumulates ? load(target) + value : value);
    }
  }
}

// Writes or adds the sum of a run's lanes, taken in their order, to one value of each target row.
INLINE void sum_lanes(const LaneRun run) {
  for (Index row = 0; row < run.rows; row++) {
    const real* source = run.source + row * run.source_stride;
    real* target = run.target + row * run.target_stride;
    real sum = source[0];
    for (int lane = 1; lane < run.lanes; lane++) {
      sum += source[lane];
    }
    *target = run.accumulates ? *target + sum * run.scale : sum * run.scale;
  }
}

template <bool ACCUMULATES>
static void run_moves(const MoveArguments args, real scale) {
  const Strided from = args.writes_far ? args.near : args.far;
  const Strided to = args.writes_far ? args.far : args.near;
  for (const Move* move = args.moves; move < args.moves + args.move_count; move++) {
    const real* source = (args.writes_far ? move->near : move->far).locate(from);
    real* target = (args.writes_far ? move->far : move->near).locate(to);
    const LaneRun run = {source,        from.example_stride, target, to.example_stride,
                         args.examples, move->lanes,         scale,  ACCUMULATES};
    if (move->far_step) {
      move_lanes(run);
    } else if (args.writes_far) {
      sum_lanes(run);
    } else {
      broadcast_lane(run);
    }
  }
}

static void run_transposition(const MoveArguments& args, const Transposition& transposition, real scale) {
  const real* sources[BLOCK];
  real* targets[BLOCK];
  for (int i = 0; i < BLOCK; i++) {
    real* near = transposition.near[i].locate(args.near);
    real* far = transposition.far[i].locate(args.far);
    sources[i] = args.writes_far ? near : far;
    targets[i] = args.writes_far ? far : near;
  }
  const bool accumulates = args.accumulates;
  const Index end = args.examples * BLOCK;
  for (Index offset = 0; offset < end; offset += BLOCK) {
    real square[SQUARE];
    transpose_rows([&](int row) INLINE_LAMBDA { return sources[row] + offset; }, square, BLOCK, BLOCK);
    for (int row = 0; row < BLOCK; row++) {
      move_lanes({square + row * BLOCK, 0, targets[row] + offset, 0, 1, BLOCK, scale, accumulates});
    }
  }
}

// Copies or adds values between the pairs of positions in a table, for each example. One direction rearranges or
// broadcasts, and the other takes its gradient, or sums.
KERNEL(move_values, MoveArguments) {
  MoveArguments local = args;
  if (!local.far.values) {
    local.far.values = step.statistics + args.statistic_offset;
  }
  const real scale = args.is_parameter_gradient ? step.gradient_weight : args.scale;
  (args.accumulates ? run_moves<true> : run_moves<false>)(local, scale);
  for (Index i = 0; i < local.transposition_count; i++) {
    run_transposition(local, local.transpositions[i], scale);
  }
}

struct ClearArguments {
  Map target;
};

// Fills a map with zeros.
KERNEL(clear_map, ClearArguments) {
  for (Index block = 0; block < args.target.blocks; block++) {
    fill_zeros(args.target.row(block, 0), args.target.rows() * BLOCK);
  }
}
