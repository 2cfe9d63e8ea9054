#include "proto/codec.h"

#include <google/protobuf/util/message_differencer.h>

#include <random>
#include <string>

#include "tests/support/matchers.h"

namespace expertd {
namespace {

using Request = v1::ForwardRequest;
using google::protobuf::util::MessageDifferencer;

Request Example() {
  Request request;
  request.set_layer(-3);
  request.set_fingerprint("abc");
  request.mutable_hidden_states()->set_dtype(v1::DTYPE_F16);
  request.mutable_hidden_states()->add_shape(1);
  request.mutable_hidden_states()->add_shape(150);
  request.mutable_hidden_states()->set_data(std::string(299, 'h') + "!");
  request.mutable_topk_ids()->set_data("ids");
  return request;
}

// Decodes `wire`, cut into slices of this size, and puts the data back into the message.
absl::StatusOr<Request> DecodeWhole(const std::string& wire, std::size_t slice_bytes) {
  std::vector<grpc::Slice> slices(1);
  for (std::size_t i = 0; i < wire.size(); i += slice_bytes) {
    slices.emplace_back(wire.substr(i, slice_bytes));
  }
  Request request;
  const auto payloads = Payloads::Decode({slices.data(), slices.size()}, request);
  if (!payloads.ok()) return payloads.status();
  const auto restore = [&](int field, auto tensor_of) {
    const ScatteredBytes bytes = payloads->At({field});
    std::string data(bytes.size(), '\0');
    bytes.CopyTo(data.data());
    if (!data.empty()) (request.*tensor_of)()->set_data(data);
  };
  restore(Request::kHiddenStatesFieldNumber, &Request::mutable_hidden_states);
  restore(Request::kTopkIdsFieldNumber, &Request::mutable_topk_ids);
  restore(Request::kTopkWeightsFieldNumber, &Request::mutable_topk_weights);
  restore(Request::kRouterInputFieldNumber, &Request::mutable_router_input);
  restore(Request::kRouterLogitsFieldNumber, &Request::mutable_router_logits);
  restore(Request::kHiddenScalesFieldNumber, &Request::mutable_hidden_scales);
  return request;
}

TEST(Codec, ProtobufReadsWhatItEncodesAndTheDataIsNotCopied) {
  Request header = Example();
  header.clear_hidden_states();
  const grpc::Slice data(Example().hidden_states().data());
  const OutgoingTensor tensor = {Request::kHiddenStatesFieldNumber, DType::kF16, {1, 150}, data};
  std::vector<grpc::Slice> slices;
  ASSERT_TRUE(Encode(header, std::span(&tensor, 1)).Dump(&slices).ok());
  EXPECT_EQ(slices.back().begin(), data.begin());

  std::string wire;
  for (const grpc::Slice& slice : slices) wire.append(slice.begin(), slice.end());
  Request parsed;
  ASSERT_TRUE(parsed.ParseFromString(wire));
  EXPECT_TRUE(MessageDifferencer::Equals(parsed, Example()));
}

TEST(Codec, DecodesWhatProtobufWroteHoweverItIsSliced) {
  for (const std::size_t slice_bytes : {1, 2, 7, 64, 1000}) {
    EXPECT_TRUE(MessageDifferencer::Equals(
        DecodeWhole(Example().SerializeAsString(), slice_bytes).value(), Example()));
  }
  EXPECT_THAT(DecodeWhole("", 1), IsOk());
}

TEST(Codec, MergesRepeatedFieldsAsProtobufDoes) {
  Request second;
  second.mutable_hidden_states()->add_shape(9);
  second.mutable_hidden_states()->set_data("later");
  Request merged = Example();
  merged.MergeFrom(second);
  const std::string wire = Example().SerializeAsString() + second.SerializeAsString();
  EXPECT_TRUE(MessageDifferencer::Equals(DecodeWhole(wire, 5).value(), merged));
}

TEST(Codec, ReadsADamagedMessageAsProtobufDoesOrRefusesIt) {
  const google::protobuf::LogSilencer quiet;
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): seeded on purpose.
  Request small = Example();
  small.mutable_hidden_states()->set_data("data");
  int accepted = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    std::string wire = small.SerializeAsString();
    wire[random() % wire.size()] = static_cast<char>(random());
    if (trial % 3 == 0) wire.resize(random() % wire.size());
    const absl::StatusOr<Request> decoded = DecodeWhole(wire, 1 + trial % 9);
    if (!decoded.ok()) continue;
    ++accepted;
    Request parsed;
    ASSERT_TRUE(parsed.ParseFromString(wire)) << "trial " << trial;
    ASSERT_TRUE(MessageDifferencer::Equals(*decoded, parsed)) << "trial " << trial;
  }
  EXPECT_GT(accepted, 1000);
}

TEST(Codec, BoundsTheHeader) {
  Request request = Example();
  request.mutable_hidden_states()->mutable_shape()->Resize(100'000, 1);
  EXPECT_THAT(DecodeWhole(request.SerializeAsString(), 4096), IsInvalid("not tensor data"));
}

}  // namespace
}  // namespace expertd
