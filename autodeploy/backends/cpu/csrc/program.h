// The interface between Python and the CPU kernels. cffi reads this file too, so it holds plain declarations only.
//
// Python lowers each op of a plan to one `Instruction`. `ad_replay` runs a list of them on one step's `Batch`.
// Terms that all the C files use:
//   depth   The inputs of a matmul: the axis that is summed over (K in BLAS).
//   panel   PANEL neighbouring outputs of a weight, which is two vectors. Weights are stored panel by panel.
//   tile    A few rows of input, whose sums with a panel fit in registers.
//   codes   The integers that stand for floats under a scale.
//   PACKED  A bfloat16 weight, held in 12 bits and multiplied as int16. See matmul_int16.c.

// Data types. Those from INT8 on are quantized.
enum {
  FLOAT32, FLOAT16, BFLOAT16, INT16, INT8, INT4, FLOAT8, PACKED, INT4_NL, INT5, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4,
  NVFP4,
};
// Activations.
enum { IDENTITY, SILU, GELU, GELU_TANH, RELU, SIGMOID, TANH, SOFTPLUS };
// Kernels.
enum {
  LINEAR, NORM, ACTIVATE, CLAMP, ADD, MUL, EMBEDDING, GATHER, OVERLAY, SELECT_ROWS, ROPE, WRITE_CACHE, ATTENTION,
  ROUTE, EXPERTS, MIX, CONV, SCAN, ALL_REDUCE, ALL_GATHER, SAMPLE, SINUSOIDS, SELECT_KEYS, SPARSE_ATTENTION,
};
enum {
  MAX_THREADS = 256,
  MAX_HEAD_DIM = 1024,
  MAX_EXPERTS = 16000,
  ALIGNMENT = 32,       // Every set's panel width divides this. Blocks and cached values are multiples of it.
  OWN_FLOATS = 1 << 16, // Scratch that a thread needs for any kernel but SAMPLE, which needs a padded row of logits.
  PACKED_BLOCK = 64,    // The depth of a PACKED matrix is a multiple of this.
  COUNTER_BYTES = 128,
  SLOT_FLOATS = 1 << 17, // The most that a rank sends in one round of a collective.
};

// One float32 row per token. A stride of 0 repeats one row; a null `data` means that the operand is absent.
typedef struct {
  float *data;
  int64_t stride;
} Rows;

// A [count, depth] matrix as [panel][depth][PANEL]. In bfloat16 the two halves of a panel's row are interleaved.
// A quantized one is [panel][group of inputs]. A group has those of these sections that its type has:
//   PANEL scales, PANEL mins of the same type, and PANEL float16 zeros.
//   Sub-scales, and then sub-mins, as bytes: [16 or 32 inputs][PANEL].
//   The bits of codes above their fourth: [32 or 16 inputs][PANEL][4]. Byte i has those of the inputs i, i + 4, ...
//   The codes: [input][PANEL] in FLOAT8, and [input / 4][PANEL][4] in INT8. Narrower ones are made unsigned, and every
//   second set of four inputs has its low four bits in the high bits of the set before.
// PACKED is what `ad_pack` writes.
typedef struct {
  void *data;
  int32_t type, count, depth;
  int32_t inputs; // The rest of `depth` pads the groups.
  int32_t group, scale_type, has_zeros;
  int32_t *order; // Null, or the input that each place in `depth` takes. -1 is none.
  float *input_scales; // Null, or a factor for each place in `depth`.
  int32_t terms; // For integer codes: an input is a sum of so many 8-bit terms. Three hold 20 to 24 bits.
} Panels;

// One LoRA adapter's change to one matrix. Both factors are panels, and `gains` is in the order of `up`'s columns.
typedef struct {
  char *down, *up;
  float *gains;
  int32_t rank; // 0 changes nothing.
  int32_t type; // Of the factors: FLOAT32 or FLOAT16.
} LoraWeights;

// One layer's keys, [block][head][key_dim][block_size], and values, [block][head][block_size][padded value_dim].
// INT16 pairs what a matmul sums over: [key_dim / 2][block_size][2] and [block_size / 2][padded value_dim][2].
typedef struct {
  void *keys, *values;
  void *key_scales, *value_scales;  // For integers: [block][head][block_size] floats, at the same strides.
  int64_t block_stride, head_stride; // In bytes.
  int32_t type, block_size, heads, key_dim, value_dim;
} Cache;

typedef struct {
  Rows cos, sin;
  int32_t dim, interleaved; // RoPE rotates the leading `dim` values of each head. 0 rotates none.
} Rotation;

// The operands of LINEAR and EXPERTS.
// When gated, the first half of each panel holds gate columns and the second half the matching up columns.
// EXPERTS has `experts` such matrices and biases in a row, and does `slots` matmuls for each token.
typedef struct {
  Rows x;
  Panels weight;
  float *bias; // In the order of the panels' columns.
  int32_t activation, gated;
  Rows ids; // Whole numbers.
  int32_t experts, slots;
  int32_t own_inputs;    // Otherwise a token's matmuls share one input.
  LoraWeights *adapters;  // By slot, or null.
} Linear;

// The operands of NORM. With a residual, a row of the output is the normalised sum followed by the sum.
typedef struct {
  Rows x, residual;
  float *weight, *bias;
  float eps;
  int32_t group, centered;
} Norm;

typedef struct {
  Rows x, y;
  int32_t activation;
  int32_t y_width, repeat; // Each value of y serves `repeat` columns, cyclically. For MIX, y holds the weights.
  float low, high;
} Elementwise;

// The operands of GATHER. An index from `x_width` on is a column of y.
typedef struct {
  Rows x, y;
  int32_t *index;
  int32_t x_width;
} Gather;

typedef struct {
  Rows logits;
  float *bias;
  float scale, eps;
  int32_t experts, softmax, normalised, groups, kept_groups, group_best;
} Route;

// The operands of CONV. `states` has a row for each state slot.
typedef struct {
  Rows x, states;
  float *weight, *bias;
  int32_t taps, activation;
} Conv;

typedef struct {
  Rows query, key, value, decay, beta, states;
  float *rates;
  int32_t heads, key_heads, key_dim, value_dim, decay_by_key;
} Scan;

typedef struct {
  Panels table;
  int32_t *ids;
  Rows computed; // In place of `ids`: whole numbers that nobody has checked. One that has no row gives NaN.
  int32_t first, count; // The table's rows. An entry of `ids` that belongs to another rank gives zeros.
  int32_t in_panels; // Otherwise the table is row-major.
} Embedding;

// The other arrays have an entry for each column. With an `original_length` of 0, none of the long ones is read.
typedef struct {
  int32_t *positions; // [token][num_axes]
  int32_t *axes, *is_sine;
  float *frequencies, *scales, *long_frequencies, *long_scales, *exponents;
  double factor;
  int32_t num_axes, shift, original_length;
} Sinusoids;

// ROPE rotates `query`. WRITE_CACHE also rotates `key`, and stores it with `value`.
typedef struct {
  Rows query, key, value;
  Rotation rotation;
  Cache cache;
  int32_t head_dim;
} Rope;

// The operands of ATTENTION, and of SPARSE_ATTENTION, which takes no window, soft cap, slopes or biases.
typedef struct {
  Rows query, sinks, biases, selected;
  Cache cache;
  float *slopes;
  int32_t num_biases, num_selected; // The first is for each head.
  int32_t recent, group; // With compression: the tokens of the window, and of a group. Otherwise 0 and 1.
  float scale, softcap;
  int32_t heads, window, chunked, always_causal;
  int32_t in_int16; // Whether it multiplies as int16, as it must with an INT16 cache, and may with an INT8 one.
} Attention;

typedef struct {
  Rows query, weights;
  Cache cache;
  int32_t heads, count, group;
} SelectKeys;

// The operands of ALL_REDUCE and ALL_GATHER. All ranks map `memory`: `size` + 1 counters, then two slots for each rank.
typedef struct {
  Rows x;
  char *memory;
  int32_t *widths; // Of each rank's x.
  int32_t rank, size;
} Collective;

// `settings` holds temperature, top_k, top_p, min_p and a uniform draw for each row. Without it all rows are greedy.
typedef struct {
  Rows logits, settings;
  int32_t *tokens;
} Sample;

// One op: its kernel, its output and its operands.
typedef struct {
  int32_t kernel;
  int32_t on_logit_rows; // Otherwise it runs on every token of the step.
  int32_t group;         // Of layers. A step has `slots` and `block_table_starts` for each, one after another.
  int32_t width;         // Of `out`, or of the logits for SAMPLE.
  Rows out;
  union {
    Linear linear;
    Norm norm;
    Elementwise elementwise;
    Embedding embedding;
    Sinusoids sinusoids;
    Rope rope;
    Attention attention;
    SelectKeys select_keys;
    Gather gather;
    Route route;
    Conv conv;
    Scan scan;
    Collective collective;
    Sample sample;
  };
} Instruction;

// One step. The arrays are those of autodeploy.core.step_input.StepInput.
typedef struct {
  int32_t num_tokens, num_sequences, num_logit_rows, num_embeddings, num_horizons, has_state_routes;
  int32_t *slots, *horizons, *query_starts, *context_lengths, *state_slots, *block_table_starts, *block_table;
  int32_t *logit_rows, *embedding_rows, *adapter_slots, *state_routes;
  float *embeddings;
  Rows projections; // Scratch for adapters. Its data is null unless a token has one.
} Batch;

// Scratch memory: `shared` by all threads, and a part of `own` for each.
typedef struct {
  float *shared, *own;
  int64_t shared_floats, own_floats; // `own` holds `own_floats` for each thread.
  int32_t threads;
  // `ad_replay` adds to these: its own time, the threads' CPU time, and the part of that in long waits at barriers.
  double wall_seconds, cpu_seconds, wait_seconds;
} Workspace;

// The arguments and results of `round_groups` in autodeploy/quantization/quantize.py.
typedef struct {
  char *values;
  float *gains, *importance, *factors;
  int8_t *codes;
  uint16_t *scales;
  int32_t type; // Of the values: FLOAT32, FLOAT16 or BFLOAT16.
  int32_t rows, groups, size, num_factors;
  int32_t lowest;       // The level of the lowest code.
  int32_t is_nonlinear; // Whether the codes are those of INT4_NL.
} Rounding;

// Integer codes, one to a byte, and the panels that they go to. Each group has `head_bytes` before its codes.
typedef struct {
  int8_t *codes; // [panel][half][lane][depth]
  int64_t panel_step, half_step, row_step;
  char *out;
  int64_t panel_bytes;
  int32_t panels, depth, group, head_bytes;
  int32_t is_narrow; // Whether only the low four bits of each are kept.
  uint32_t flipped;  // The bits that are then inverted, in each 32.
} CodePacking;

// A float32 matmul with a matrix of integer codes, one to a byte. Its groups are of 32 or 64 inputs.
typedef struct {
  int8_t *codes; // [height][depth]
  float *scales; // [height][depth / group]
  float *x;      // [panel][depth][PANEL], with a token in each column.
  float *out;    // [panel][height][PANEL]
  int32_t height, depth, group, panels;
  int32_t is_nonlinear; // Whether the codes are those of INT4_NL.
} CodeMatmul;

// Runs the instructions in order. `seconds`, where given, gains the time that each one took.
void ad_replay(const Instruction *instructions, int32_t count, const Batch *batch, Workspace *workspace,
               double *seconds);
// Converts bfloat16 weights, [panel][PANEL][depth], to the PACKED layout.
void ad_pack(const uint16_t *columns, int64_t panels, int32_t depth, char *out);
void ad_pack_codes(const CodePacking *job);
void ad_round_groups(const Rounding *job);
// `pack_nibbles` and `unpack_nibbles` of autodeploy/quantization/nibbles.py, for `count` pairs of codes.
void ad_pack_nibbles(const uint16_t *pairs, int64_t count, uint8_t *packed);
void ad_unpack_nibbles(const uint8_t *packed, int64_t count, uint16_t *pairs);
void ad_multiply_codes(const CodeMatmul *job);
int64_t ad_packed_panel_bytes(int32_t depth);
int32_t ad_panel_width(void);
int32_t ad_has_threads(void);
int32_t ad_cpu_has_avx2(void);
int32_t ad_cpu_has_avx512(void);
int32_t ad_cpu_has_vnni(void);
int32_t ad_cpu_has_dotprod(void);
int32_t ad_cpu_has_i8mm(void);
