// Each token's largest logits, by insertion, and their shares of the softmax.

struct Arguments {
  const float* logits;
  float* out;
  i64* ids;
  i64 tokens, experts, chosen, normalized;
};

static void choose(const Arguments& a, const float* logits, float* weights, i64* ids) {
  auto goes_before = [&](i64 later, i64 earlier) { return logits[later] > logits[earlier] || logits[later] != logits[later]; };
  for (i64 expert = 0; expert < a.experts; ++expert) {
    i64 rank = lesser(expert, a.chosen);
    for (; rank > 0 && goes_before(expert, ids[rank - 1]); --rank)
      if (rank < a.chosen) ids[rank] = ids[rank - 1];
    if (rank < a.chosen) ids[rank] = expert;
  }
  auto share = [&](i64 expert) { return exp_of(logits[expert] - logits[ids[0]]); };
  double total = 0;
  for (i64 i = 0; i < (a.normalized ? a.chosen : a.experts); ++i) total += share(a.normalized ? ids[i] : i);
  for (i64 rank = 0; rank < a.chosen; ++rank) weights[rank] = share(ids[rank]) / total;
}

extern "C" int choose_experts(const Arguments& a, int torch_threads) {
  return on_team(torch_threads, lesser(a.tokens, a.tokens * a.experts / VALUES_WORTH_A_THREAD), [&] {
    for (auto [token, end] = share_of(a.tokens); token < end; ++token)
      choose(a, a.logits + token * a.experts, a.out + token * a.chosen, a.ids + token * a.chosen);
    return 0;
  });
}
