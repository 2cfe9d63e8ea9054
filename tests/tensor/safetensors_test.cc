#include "tensor/safetensors.h"

#include <array>
#include <bit>
#include <ctime>

#include "absl/strings/str_cat.h"
#include "tests/support/files.h"
#include "tests/support/matchers.h"

namespace expertd {
namespace {

class Safetensors : public FileTest {
 protected:
  absl::StatusOr<SafetensorsFile> Open(const std::string& header, int data_bytes) const {
    const auto length = std::bit_cast<std::array<char, 8>>(header.size());
    return SafetensorsFile::Open(
        Write("file", std::string(length.data(), 8) + header + std::string(data_bytes, 'x')));
  }
};

TEST_F(Safetensors, ReadsWhatItWrote) {
  const std::array<std::int32_t, 6> values = {1, 2, 3, 4, 5, 6};
  const auto path = directory() / "file";
  ASSERT_THAT(
      WriteSafetensors(path, {{"a", {DType::kF32, {0, 4}, {}}},
                              {"b", {DType::kI32, {2, 3}, std::as_bytes(std::span(values))}}}),
      IsOk());
  const SafetensorsFile file = SafetensorsFile::Open(path).value();
  EXPECT_THAT(file.Names(), testing::ElementsAre("a", "b"));
  const SafetensorsFile::Entry entry = file.Find("b").value();
  EXPECT_EQ(entry.dtype, DType::kI32);
  EXPECT_EQ(entry.shape, (Shape{2, 3}));
  std::array<std::int32_t, 2> tail = {};
  EXPECT_THAT(file.Read(entry, 16, std::as_writable_bytes(std::span(tail))), IsOk());
  EXPECT_THAT(tail, testing::ElementsAre(5, 6));
  EXPECT_THAT(file.Read(entry, 20, std::as_writable_bytes(std::span(tail))),
              IsInvalid("cannot read"));

  std::filesystem::resize_file(path, std::filesystem::file_size(path) - 1);
  EXPECT_THAT(file.Read(entry, 16, std::as_writable_bytes(std::span(tail))),
              IsInvalid("changed while it was being read"));
}

TEST_F(Safetensors, TensorsMustCoverTheDataExactly) {
  const auto open = [&](const char* second, int data_bytes) {
    return Open(absl::StrCat(R"({"z": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]},
                                 "none": {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]},
                                 "a": {"dtype": "U8", "shape": [4], "data_offsets": )",
                             second, "}}"),
                data_bytes);
  };
  EXPECT_THAT(open("[4, 8]", 8), IsOk());
  EXPECT_THAT(open("[4, 8]", 9), IsInvalid("its tensors take 8 bytes, and the file has 9"));
  EXPECT_THAT(open("[5, 9]", 9), IsInvalid("a begins at byte 5 of the data"));
  EXPECT_THAT(open("[3, 7]", 7), IsInvalid("a begins at byte 3 of the data"));
}

TEST_F(Safetensors, AFileThatIsReplacedByRenamingStaysReadable) {
  const auto file = Open("{}", 0);
  std::filesystem::rename(Write("new", "other"), directory() / "file");
  EXPECT_THAT(file.value().CheckUnchanged(), IsOk());
}

TEST_F(Safetensors, NamesWhatIsWrongWithAFile) {
  EXPECT_THAT(SafetensorsFile::Open(directory() / "absent"), IsInvalid("absent: No such file"));
  EXPECT_THAT(SafetensorsFile::Open(directory()), IsInvalid("Is a directory"));
  EXPECT_THAT(SafetensorsFile::Open(Write("empty", "")), IsInvalid("truncated"));
  EXPECT_THAT(SafetensorsFile::Open(Write("lfs", "version https://git-lfs.github.com/spec/v1\n")),
              IsInvalid("Git LFS"));
  EXPECT_THAT(SafetensorsFile::Open(Write("html", "<!DOCTYPE html>")),
              IsInvalid("not a safetensors"));
  EXPECT_THAT(Open("[1]", 0), IsInvalid("not a safetensors header"));
  EXPECT_THAT(Open(R"({"a": {"dtype": "F32"}})", 0), IsInvalid("not a safetensors header"));
  EXPECT_THAT(Open(std::string(100'000, '['), 0), IsInvalid("not a safetensors header"));
  EXPECT_THAT(Open(R"({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}})", 7),
              IsInvalid("truncated"));
}

TEST_F(Safetensors, RefusesASizeThatIsNoCount) {
  for (const std::string number : {"2.5", "-1e308", "-2", "9223372036854775808", "[2]"}) {
    for (const std::string& sizes : {R"("data_offsets": [0, 2], "shape": [)" + number,
                                     R"("shape": [2], "data_offsets": [0, )" + number}) {
      EXPECT_THAT(Open(R"({"a": {"dtype": "U8", )" + sizes + "]}}", 2),
                  IsInvalid("a needs a shape and two data_offsets"));
    }
  }
}

TEST_F(Safetensors, ListsManyTensorsInLinearTime) {
  constexpr int kTensors = 100'000;
  std::string header = R"({"__metadata__": null)";
  for (int i = 0; i < kTensors; ++i) {
    absl::StrAppend(&header, ",\"", i, R"(": {"dtype":"U8","shape":[1],"data_offsets":[)", i, ",",
                    i + 1, "]}");
  }
  const std::clock_t start = std::clock();
  EXPECT_EQ(Open(header + "}", kTensors).value().Names().size(), kTensors);
  EXPECT_LT(std::clock() - start, 10 * CLOCKS_PER_SEC);  // Quadratic time comes to a minute.
}

TEST_F(Safetensors, ChecksATensorWhenItIsAskedFor) {
  const SafetensorsFile file = Open(R"({
      "__metadata__": {"format": "pt"},
      "mask": {"dtype": "BOOL", "shape": [4], "data_offsets": [0, 4]},
      "huge": {"dtype": "F32", "shape": [1000000, 1000000], "data_offsets": [4, 8]}})",
                                    8)
                                   .value();
  EXPECT_THAT(file.Find("mask"), IsInvalid("mask: the dtype BOOL is not supported"));
  EXPECT_THAT(file.Find("huge"), IsInvalid("expected 4000000000000 bytes"));
  EXPECT_THAT(file.Find("other"), IsInvalid("other is missing"));
}

TEST_F(Safetensors, WritesThroughALinkAndReportsAFailure) {
  std::filesystem::create_symlink(Write("target", "old"), directory() / "link");
  EXPECT_THAT(WriteSafetensors(directory() / "link", {}), IsOk());
  EXPECT_THAT(SafetensorsFile::Open(directory() / "target"), IsOk());
  EXPECT_THAT(WriteSafetensors(directory() / "absent" / "file", {}), IsInvalid("No such file"));
}

}  // namespace
}  // namespace expertd
