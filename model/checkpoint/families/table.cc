// The families that are served, with the defaults of transformers 5.27.
#include "model/checkpoint/families/blocks.h"
#include "model/checkpoint/families/experts.h"
#include "model/checkpoint/families/family.h"
#include "model/checkpoint/families/routers.h"
#include "model/checkpoint/families/text_configs.h"

namespace expertd {
namespace families {
namespace {

std::vector<Family> Table() {
  const Synonyms width = {"intermediate_size"};
  const Synonyms moe_width = {"moe_intermediate_size"};
  const Synonyms either_width = {"intermediate_size", "moe_intermediate_size"};
  // A family's own keys come first, in the order in which they override each other in transformers.
  // The others can only help, since the router's shape must confirm the number.
  const Synonyms num = {"num_experts", "num_local_experts", "n_routed_experts"};
  const Synonyms num_routed = {"num_experts", "n_routed_experts", "num_local_experts"};
  const Synonyms local = {"num_local_experts", "num_experts", "n_routed_experts"};
  const Synonyms local_routed = {"num_local_experts", "n_routed_experts", "num_experts"};

  const char* sparse_moe = "block_sparse_moe.";
  const Naming multimodal = {.text_config = TextConfig};
  const std::pair<std::string, Synonyms> num_shared = {"n_shared_experts", {"num_shared_experts"}};
  const std::pair<std::string, Synonyms> num_dense = {"first_k_dense_replace",
                                                      {"num_dense_layers"}};
  const std::map<std::string, Synonyms> kimi_keys = {
      {"n_group", {"num_expert_group", "n_group"}},
      {"n_shared_experts", {"num_shared_experts", "n_shared_experts"}},
      {"norm_topk_prob", {"moe_renormalize", "norm_topk_prob"}},
      {"num_experts_per_tok", {"num_experts_per_token", "num_experts_per_tok"}},
      {"scoring_func", {"moe_router_activation_func", "scoring_func"}}};

  std::map<std::string, Synonyms> bailing_keys = kimi_keys;
  bailing_keys["swiglu_limits"] = {"swiglu_limits", "expert_swiglu_limit_list"};
  bailing_keys["swiglu_limits_shared"] = {"swiglu_limits_shared", "share_expert_swiglu_limit_list"};
  const char* selection_bias = "mlp.gate.e_score_correction_bias";
  const Naming inkling2_names = {
      .text_config = TextConfig,
      .keys = {{"routed_scaling_factor", {"routed_scaling_factor", "route_scale"}}},
      .tensors = {{"mlp.gate.bias", selection_bias}}};
  // save_pretrained mistakes this matrix for a gate of the attention.
  const Renamings hy_v4_tensors = {
      {"mlp.shared_experts.linear_gate.", "mlp.shared_experts.gate_proj."}};
  const Naming kolibri_names = {.tensors = {{"moe.router.expert_bias", selection_bias}}};

  const std::vector<BlockPart> deepseek_v3 = {HiddenAct, DeepSeekV3Router<8, 4, 2.5F>,
                                              NormTopKOrNull<true>, CountedShared<1>};
  const std::vector<BlockPart> glm4 = {HiddenAct, DeepSeekV3Router<1, 1, 1.0F>, NormTopK<true>,
                                       CountedShared<1>};
  const std::vector<BlockPart> qwen3_next = {HiddenAct, NormTopK<true>, GatedShared<512>};

  const std::vector<BlockPart> hy_v4 = {ClampedSiluIfRouted, DeepSeekV3Router<1, 1, 2.827F>,
                                        NormTopK<true>, CountedShared<1>};
  const std::vector<BlockPart> inkling2 = {Inkling2Situ, BiasedChosenScores<Scoring::kSigmoid>,
                                           Renormalized, GuardedAndScaled<8.0F>};
  const std::vector<BlockPart> kolibri = {HiddenAct, KolibriRouter, NormTopK<false>,
                                          PlainShared<512>};

  // clang-format off
  return {
    {"afmoe", {32, 2048, 1408, 64, 6}, moe_width, num, FirstKDense<1>,
     {HiddenAct, AfmoeRouter, CountedShared<2>},
     {.keys = {num_dense, num_shared, {"routed_scaling_factor", {"route_scale"}},
               {"scoring_func", {"score_func"}}}}},
    {"aria", {32, 4096, 4096, 8, 2}, width, {"moe_num_experts"}, EveryLayer,
     {OnlySilu, NoMlpBias, Renormalized, CountedShared<2>},
     {.stacking = Stacking::kColumns, .text_config = TextConfig,
      .keys = {{"n_shared_experts", {"moe_num_shared_experts"}},
               {"num_experts_per_tok", {"moe_topk"}}},
      .tensors = {{"mlp.experts.fc1.weight", "mlp.experts.gate_up_proj"},
                  {"mlp.experts.fc2.weight", "mlp.experts.down_proj"}}}},
    // The norm after the block is the caller's, wherever it is stored.
    {"axk1", {61, 7168, 2048, 192, 8}, moe_width, local_routed, TypesOrFirstKAndFrequency<1>,
     deepseek_v3, {.tensors = {{"mlp.post_mlp_layernorm.", "post_mlp_layernorm."}}}},
    {"axk2", {48, 2048, 512, 128, 8}, moe_width, local_routed, TypesOrFirstKAndFrequency<1>,
     {HiddenAct, Axk2Router, NormTopK<true>, CountedShared<1>}},
    {"bailing_hybrid", {42, 2560, 768, 512, 8}, moe_width, num, TypesOrFirstK<2>,
     {HiddenAct, CappedSiluByLayer, DeepSeekV3Router<8, 4, 2.5F>, NormTopK<true>, CountedShared<1>},
     {.keys = bailing_keys, .tensors = {{"mlp.gate.expert_bias", selection_bias}}}},
    {"beam", {52, 5120, 2560, 256, 8}, moe_width, num, TypesOrFixed<3>,
     {HiddenAct, DeepSeekV3Router<8, 4, 2.5F>, NormTopK<true>}},
    {"cohere2_moe", {40, 8192, 22528, 8, 2}, width, num, TypesOrFirstK<0>, {HiddenAct, Cohere2},
     {.keys = {num_shared}}},
    {"dbrx", {24, 2048, 3584, 4, 1}, {"ffn_config.ffn_hidden_size"}, {"ffn_config.moe_num_experts"},
     EveryLayer, {HiddenAct, DbrxRouter},
     {.block = "ffn.", .stacking = Stacking::kConcatenated, .text_config = WithFfnConfig,
      .keys = {{"hidden_act", {"ffn_config.ffn_act_fn.name"}},
               {"hidden_size", {"hidden_size", "d_model"}},
               {"num_experts_per_tok", {"ffn_config.moe_top_k"}},
               {"num_hidden_layers", {"num_hidden_layers", "n_layers"}}},
      .tensors = {{"ffn.experts.mlp.w1", "ffn.experts.gate_proj"},
                  {"ffn.experts.mlp.v1", "ffn.experts.up_proj"},
                  {"ffn.experts.mlp.w2", "ffn.experts.down_proj"}}}},
    {"deepseek_ocr2", {32, 4096, 1407, 64, 0}, moe_width, num_routed, TypesOrFirstK<0>,
     {HiddenAct, NoMlpBias, DeepSeekV2Router<0>, CountedShared<2>}, multimodal},
    {"deepseek_v2", {32, 4096, 1407, 64, 0}, moe_width, num_routed, FirstKDense<0>,
     {HiddenAct, NoMlpBias, DeepSeekV2Router<0>, CountedShared<2>}},
    {"deepseek_v3", {61, 7168, 2048, 256, 8}, moe_width, local_routed, FirstKDense<3>, deepseek_v3},
    {"deepseek_v32", {61, 7168, 2048, 256, 8}, moe_width, local, TypesOrFirstK<3>,
     {HiddenAct, DeepSeekV3Router<8, 4, 2.5F>, NormTopK<true>, CountedShared<1>}},
    {"deepseek_v4", {43, 4096, 2048, 256, 6}, either_width, local_routed, EveryLayer,
     {OnlySilu, ClampedSilu, NoMlpBias, BiasedChosenScores<Scoring::kSqrtSoftplus>, Renormalized,
      GuardedAndScaled<1.5F>, HashRoutedLayers, OneShared},
     {.block = "ffn.",
      .tensors = {{"ffn.gate.bias", selection_bias}, {"mlp.gate.bias", selection_bias}}}},
    // Its router has another bias for the tokens of images.
    {"deepseek_v41", {0, 0, 0, 0, 0}, moe_width, {"n_routed_experts"}, EveryLayer,
     {OnlySilu, ClampedSilu, RoutedByCaller, CountedShared<0>},
     {.block = "ffn.", .text_config = TextConfig}},
    {"dots1", {62, 4608, 1408, 0, 0}, moe_width, local_routed, FirstKDense<0>,
     {HiddenAct, DeepSeekV3Router<1, 1, 1.0F>, NormTopKOrNull<false>, CountedShared<0>}},
    {"dots3_note", {46, 5120, 1536, 256, 8}, moe_width, local_routed, TypesOrFirstKAndFrequency<1>,
     {HiddenAct, DeepSeekV3Router<1, 1, 1.0F>, NormTopK<true>, Dots3Shared}, multimodal},
    {"ernie4_5_moe", {28, 2560, 1536, 64, 6}, moe_width, {"num_experts", "moe_num_experts"},
     ErnieLayers, {HiddenAct, NoMlpBias, ErnieRouter, CountedShared<2>},
     {.keys = {{"mlp_bias", {"use_bias"}}, {"n_shared_experts", {"moe_num_shared_experts"}},
               {"num_experts_per_tok", {"num_experts_per_tok", "moe_k"}}},
      .tensors = {{"mlp.moe_statics.", "mlp.gate."}, {"mlp.gate.moe_statics.", "mlp.gate."}}}},
    {"exaone_moe", {32, 4096, 1024, 64, 8}, moe_width, num, TypesOrFirstK<1>,
     {HiddenAct, DeepSeekV3Router<1, 1, 2.5F>, NormTopK<true>, CountedShared<1>},
     {.keys = {num_shared}}},
    {"expertd", {1, 0, 0, 0, 0}, moe_width, num, ListedLayers, {Custom}},
    {"flex_olmo", {32, 4096, 11008, 7, 5}, width, local, EveryLayer, {HiddenAct, NormTopK<false>}},
    {"flint", {49, 2048, 512, 256, 6}, moe_width, num, FlintLayers,
     {HiddenAct, Sigmoid, NormTopK<true>, PlainShared<1024>}},
    {"gemma4", {30, 2304, 0, 0, 0}, moe_width, num, Gemma4Layers, {Gemma4, Renormalized},
     {.block = "", .text_config = TextConfig,
      .keys = {{"num_experts_per_tok", {"top_k_experts"}}}}},
    {"glm4_moe", {46, 4096, 1408, 128, 8}, moe_width, local_routed, FirstKDense<1>, glm4},
    {"glm4_moe_lite", {47, 2048, 1536, 64, 4}, moe_width, local_routed, TypesOrFixed<1>,
     {HiddenAct, DeepSeekV3Router<1, 1, 1.8F>, NormTopK<true>, CountedShared<1>}},
    {"glm4v_moe", {46, 4096, 1408, 128, 8}, moe_width, local_routed, FirstKDense<1>, glm4,
     multimodal},
    {"glm5_next", {45, 4096, 2048, 288, 8}, moe_width, local_routed, TypesOrFixed<3>,
     {OnlySilu, ClampedSilu, DeepSeekV3Router<1, 1, 2.5F>, NormTopK<true>, CountedShared<1>},
     multimodal},
    {"glm_moe_dsa", {78, 6144, 2048, 256, 8}, moe_width, local, TypesOrFirstK<3>,
     {HiddenAct, DeepSeekV3Router<1, 1, 2.5F>, NormTopK<true>, CountedShared<1>}},
    {"gpt_oss", {36, 2880, 2880, 128, 4}, width, num, EveryLayer, {GptOss, Renormalized},
     {.stacking = Stacking::kInterleaved}},
    {"granitemoe", {32, 4096, 11008, 8, 2}, width, local, EveryLayer, {HiddenAct, Renormalized},
     {sparse_moe}},
    {"granitemoe_swa", {32, 4096, 11008, 8, 2}, width, local, EveryLayer,
     {HiddenAct, Renormalized, GraniteShared<0>}, {sparse_moe}},
    {"granitemoehybrid", {32, 4096, 11008, 8, 2}, width, local, EveryLayer,
     {HiddenAct, Renormalized, GraniteShared<1024>}, {sparse_moe}},
    {"granitemoeshared", {32, 4096, 11008, 8, 2}, width, local, EveryLayer,
     {HiddenAct, Renormalized, GraniteShared<0>}, {sparse_moe}},
    {"hunyuan_v1_moe", {32, 4096, 11008, 1, 1}, width, local, EveryLayer,
     {HiddenAct, Renormalized, OneShared},
     {.text_config = WithOneTopK,
      .keys = {{"num_experts_per_tok", {"num_experts_per_tok", "moe_topk"}}},
      .tensors = {{"mlp.shared_mlp.", "mlp.shared_experts."}}}},
    {"hy_v3", {80, 4096, 1536, 192, 8}, moe_width, local, TypesOrFixed<1>,
     {HiddenAct, NoMlpBias, BiasedSigmoid, Renormalized, GuardedAndScaled<2.826F>, HyV3Shared},
     {.keys = {num_shared, {"routed_scaling_factor", {"router_scaling_factor"}}},
      .tensors = {{"mlp.shared_mlp.", "mlp.shared_experts."}}}},
    {"hy_v4", {34, 2816, 768, 256, 8}, moe_width, local_routed, TypesOrFixed<1>, hy_v4,
     {.tensors = hy_v4_tensors}},
    {"hy_v4_vl", {78, 6144, 2048, 256, 8}, moe_width, local_routed, TypesOrFixed<1>, hy_v4,
     {.text_config = TextConfig, .tensors = hy_v4_tensors}},
    // Its router weights the shared experts too, so they are the caller's.
    {"inkling", {66, 6144, 3072, 256, 6}, moe_width, local_routed, TypesOrFirstK<0>,
     {HiddenAct, InklingWidth, RoutedByCaller},
     {.text_config = TextConfig, .keys = {{"first_k_dense_replace", {"dense_mlp_idx"}}},
      .tensors = {{"mlp.shared_experts.", "shared_experts."}}}},
    {"inkling2", {48, 4608, 2304, 384, 8}, either_width, local_routed, EveryLayer, inkling2,
     inkling2_names},
    {"inkling2_loop", {24, 2304, 1152, 128, 8}, either_width, local_routed, EveryLayer, inkling2,
     inkling2_names},
    {"jamba", {32, 4096, 14336, 16, 2}, width, local, JambaLayers, {HiddenAct}, {"feed_forward."}},
    {"kimi_k2", {61, 7168, 2048, 256, 8}, moe_width, local_routed, FirstKDense<3>, deepseek_v3},
    {"kimi_k3", {32, 4096, 0, 0, 0}, moe_width, {"num_experts"}, TypesOrFirstKAndFrequency<0>,
     {KimiK3, DeepSeekV3Router<1, 1, 1.0F>, NormTopK<true>, CountedShared<0>},
     {.block = sparse_moe, .text_config = TextConfig, .keys = kimi_keys}},
    {"kimi_linear", {27, 2304, 1024, 256, 8}, moe_width, num, TypesOrFirstK<1>,
     {HiddenAct, DeepSeekV3Router<1, 1, 2.446F>, NormTopK<true>, CountedShared<1>},
     {.block = sparse_moe, .keys = kimi_keys}},
    {"kolibri1", {50, 2560, 512, 384, 6}, moe_width, local, EveryLayer, kolibri, kolibri_names},
    {"kolibri1_1", {50, 2560, 512, 384, 6}, moe_width, local, KolibriLayers, kolibri,
     kolibri_names},
    {"laguna", {40, 2048, 512, 256, 8}, moe_width, num, TypesOrFixed<1>,
     {HiddenAct, LagunaRouter, Renormalized, Scaled<1.0F>, PlainShared<512>},
     {.keys = {{"routed_scaling_factor", {"moe_routed_scaling_factor"}}},
      .tensors = {{"mlp.experts.e_score_correction_bias", selection_bias}}}},
    {"lara_mini", {34, 1024, 512, 128, 4}, moe_width, num, EveryLayer,
     {HiddenAct, NormTopK<true>, PlainShared<512>}},
    {"lfm2_moe", {32, 2048, 1792, 32, 4}, moe_width, num, FirstKDense<2>,
     {Lfm2Router, NormTopK<true>}, {.block = "feed_forward.", .keys = {num_dense}}},
    {"llama4", {48, 5120, 8192, 16, 1}, width, local, ListedLayers, {HiddenAct, Llama4, OneShared},
     {.block = "feed_forward.", .stacking = Stacking::kColumns, .text_config = TextConfig}},
    // The caller adds its identity experts.
    {"longcat_flash", {28, 6144, 2048, 512, 12},
     {"moe_intermediate_size", "expert_ffn_hidden_size"}, local_routed, LongcatLayers,
     {HiddenAct, RoutedByCaller},
     {.keys = {{"num_experts_per_tok", {"num_experts_per_tok", "moe_topk"}}}}},
    {"mellum", {28, 2304, 896, 64, 8}, moe_width, local, TypesOrFixed<0>,
     {HiddenAct, NormTopK<true>}},
    {"mimo_v2_flash", {48, 4096, 2048, 256, 8}, moe_width, local_routed, TypesOrFixed<1>,
     {HiddenAct, MimoRouter, NormTopK<true>}},
    {"minicpm5_moe", {28, 2048, 512, 160, 16}, moe_width, local_routed, TypesOrFirstK<1>,
     {HiddenAct, DeepSeekV3Router<1, 1, 3.66F>, NormTopK<true>, CountedShared<1>}},
    {"minimax", {32, 4096, 14336, 8, 2}, width, num, EveryLayer, {HiddenAct, Renormalized},
     {sparse_moe}},
    {"minimax_m2", {62, 3072, 1536, 256, 8}, width, num, EveryLayer,
     {HiddenAct, BiasedSigmoid, Renormalized}, {sparse_moe}},
    {"minimax_m3_vl", {60, 6144, 3072, 128, 4}, width, num, MiniMaxM3Layers,
     {ClampedSwiglu, BiasedSigmoid, Renormalized, Scaled<2.0F>, PlainShared<3072>},
     {.block = sparse_moe, .text_config = TextConfig,
      .keys = {{"shared_expert_intermediate_size", {"shared_intermediate_size"}}}}},
    {"mistral4", {36, 4096, 2048, 128, 4}, moe_width, local_routed, FirstKDense<0>,
     {HiddenAct, TopTwoGroups<1, 1, 1.0F>, NormTopKOrNull<true>, CountedShared<1>}},
    {"mistral_large4", {72, 6144, 6144, 128, 4}, moe_width, num, TypesOrFirstK<1>,
     {HiddenAct, TopTwoGroups<1, 1, 1.0F>, Renormalized, CountedShared<1>},
     {.text_config = TextConfig,
      .tensors = {{"gate.", "mlp.gate."}, {"shared_experts.", "mlp.shared_experts."}}}},
    {"mixtral", {32, 4096, 14336, 8, 2}, width, num, EveryLayer, {HiddenAct, Renormalized},
     {sparse_moe}},
    {"muse_spark", {62, 8192, 4096, 256, 8}, moe_width, local, TypesOrFixed<0>,
     {HiddenAct, BiasedSigmoid, MuseSpark}, multimodal},
    {"nemotron_h", {0, 4096, 7688, 8, 2}, moe_width, local_routed, HybridPattern,
     {NoMlpBias, Nemotron, DeepSeekV3Router<1, 1, 1.0F>, NormTopK<true>}, {"mixer."}},
    {"olmoe", {16, 2048, 2048, 64, 8}, width, local, EveryLayer, {HiddenAct, NormTopK<false>}},
    {"phimoe", {32, 4096, 6400, 16, 2}, width, local, EveryLayer, {HiddenAct, RoutedByCaller},
     {sparse_moe}},
    {"qwen2_moe", {24, 2048, 1408, 60, 4}, moe_width, num, SparseStep,
     {HiddenAct, NormTopK<false>, GatedShared<5632>}},
    {"qwen3_5_moe", {40, 2048, 512, 256, 8}, moe_width, num, EveryLayer,
     {HiddenAct, Renormalized, GatedShared<512>}, multimodal},
    {"qwen3_moe", {24, 2048, 768, 128, 8}, moe_width, local, SparseStep,
     {HiddenAct, NormTopK<false>}},
    {"qwen3_next", {48, 2048, 512, 512, 10}, moe_width, num, SparseStep, qwen3_next},
    {"qwen3_omni_moe", {28, 2048, 768, 128, 8}, moe_width, num, SparseStep,
     {HiddenAct, NormTopK<true>}, {.text_config = ThinkerConfig}},
    {"qwen3_vl_moe", {24, 2048, 1408, 60, 4}, moe_width, local, SparseStep,
     {HiddenAct, Renormalized}, {.stacking = Stacking::kColumns, .text_config = TextConfig}},
    {"qwen4_exp", {40, 2048, 512, 512, 10}, moe_width, num, EveryLayer, qwen3_next, multimodal},
    {"qwen4_moe", {40, 2048, 512, 512, 10}, moe_width, num, EveryLayer, qwen3_next, multimodal},
    {"solar_open", {48, 4096, 1280, 128, 8}, moe_width, local_routed, EveryLayer, glm4},
    {"step3p7", {45, 4096, 1280, 288, 8}, moe_width,
     {"moe_num_experts", "n_routed_experts"}, StepLayers,
     {CappedSiluByLayer, NoMlpBias, StepRouter, Renormalized, Scaled<1.0F>, PlainShared<1280>},
     {.block = "moe.", .text_config = TextConfig,
      .keys = {{"num_experts_per_tok", {"moe_top_k", "num_experts_per_tok"}},
               {"routed_scaling_factor", {"moe_router_scaling_factor"}},
               {"scoring_func", {"moe_router_activation"}},
               {"shared_expert_intermediate_size", {"share_expert_dims", "share_expert_dim"}}},
      .tensors = {{"moe.router_bias", selection_bias}, {"share_expert.", "moe.shared_experts."},
                  {"moe.gate_proj.weight", "moe.experts.gate_proj"},
                  {"moe.up_proj.weight", "moe.experts.up_proj"},
                  {"moe.down_proj.weight", "moe.experts.down_proj"}}}},
    {"unlimited_ocr", {12, 1280, 896, 64, 6}, moe_width, num_routed, TypesOrFirstK<1>,
     {HiddenAct, NoMlpBias, DeepSeekV2Router<1>, CountedShared<2>},
     {.text_config = TextOrLanguageConfig}},
    {"zaya", {40, 2048, 2048, 16, 1}, moe_width, num, EveryLayer, {HiddenAct, RoutedByCaller}},
  };
  // clang-format on
}

}  // namespace
}  // namespace families

const std::vector<Family>& Families() {
  static const std::vector<Family> table = families::Table();
  return table;
}

}  // namespace expertd
