// The kernel that moves a call's tensors between a GPU and pinned memory. One launch takes all the
// inputs, where the copy engine would need a turn for each. It is PTX, which the driver compiles
// for any GPU, so that building the client needs no nvcc.
#pragma once

namespace expertd::cuda {

inline constexpr int kCopyBytesPerThread = 16;

// Its argument is an array of kMaxCopies Copy. The CTAs of grid row y do copy number y. Loads are
// volatile, so that none finds an earlier call's bytes in a cache.
inline constexpr char kCopyKernelName[] = "expertd_copy";
inline constexpr char kCopyKernel[] = R"(
.version 7.0
.target sm_70
.address_size 64

.visible .entry expertd_copy(.param .align 8 .b8 copies[144]) {
  .reg .pred %no, %more;
  .reg .b16 %byte;
  .reg .b32 %row, %cta, %threads, %thread, %a, %b, %c, %d;
  .reg .b64 %copy, %to, %from, %bytes, %first, %count, %bits;

  mov.u32 %row, %ctaid.y;
  mov.u64 %copy, copies;
  mad.wide.u32 %copy, %row, 24, %copy;
  ld.param.u64 %to, [%copy];
  ld.param.u64 %from, [%copy + 8];
  ld.param.u64 %bytes, [%copy + 16];

  mov.u32 %cta, %ctaid.x;
  mov.u32 %threads, %ntid.x;
  mov.u32 %thread, %tid.x;
  cvt.u64.u32 %first, %thread;
  mad.wide.u32 %first, %cta, %threads, %first;
  mul.lo.u64 %first, %first, 16;
  setp.ge.u64 %no, %first, %bytes;
  @%no ret;
  add.u64 %to, %to, %first;
  add.u64 %from, %from, %first;
  sub.u64 %count, %bytes, %first;
  min.u64 %count, %count, 16;

  // One vector, if it is whole and both addresses are aligned.
  or.b64 %bits, %to, %from;
  or.b64 %bits, %bits, %count;
  and.b64 %bits, %bits, 15;
  setp.ne.u64 %no, %bits, 0;
  @%no bra BY_BYTES;
  ld.volatile.global.v4.u32 {%a, %b, %c, %d}, [%from];
  st.global.v4.u32 [%to], {%a, %b, %c, %d};
  ret;

BY_BYTES:
  ld.volatile.global.u8 %byte, [%from];
  st.global.u8 [%to], %byte;
  add.u64 %to, %to, 1;
  add.u64 %from, %from, 1;
  sub.u64 %count, %count, 1;
  setp.ne.u64 %more, %count, 0;
  @%more bra BY_BYTES;
  ret;
}
)";

}  // namespace expertd::cuda
