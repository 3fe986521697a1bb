// Branches and barriers.
#include "decoder.h"

namespace gpu_count {
namespace {

constexpr int kInstructionBytes = 16;

int Target(Decoder& d) { return d.Integer() / kInstructionBytes; }

int ConvergenceBarrier(Decoder& d) {
  const std::string name = d.Next(Operand::kName).text;
  Require(name[0] == 'B', "unknown operand");
  return std::stoi(name.substr(1));
}

// An indirect jump: each lane goes to the address in its register, relative to the line `base`.
void JumpEach(Warp& warp, Mask lanes, const Operand& address, int base) {
  const auto addresses = Read<int32_t>(warp, address);
  while (lanes) {
    const int32_t first = addresses[std::countr_zero(lanes)];
    Mask alike = 0;
    ForEachLane(lanes, [&](int lane) { alike |= Mask{addresses[lane] == first} << lane; });
    warp.Jump(alike, base + first / kInstructionBytes);
    lanes &= ~alike;
  }
}

}  // namespace

INSTRUCTION(Nothing, "NOP YIELD ENDCOLLECTIVE") {
  return [](Warp&, Mask) {};
}

// With .DIV the branch is taken if some of the named lanes have diverged, and with .CONV if none
// has.
INSTRUCTION(Branch, "BRA") {
  const Operand condition = d.OptionalPredicate();
  const int if_apart = d.Choose({"CONV", "DIV"}, -1);
  const Operand named = if_apart < 0 ? Operand() : d.In<uint32_t>();
  return [=, target = Target(d)](Warp& warp, Mask lanes) {
    if (if_apart >= 0 && bool(Read<Mask>(warp, named)[0] & warp.alive & ~warp.active) != if_apart) {
      return;
    }
    warp.Jump(lanes & MaskOf(warp, condition), target);
  };
}

// The caller has put the return address in a register.
INSTRUCTION(Call, "CALL") {
  d.Choose({"REL"});
  d.Choose({"NOINC"});
  return [target = Target(d)](Warp& warp, Mask lanes) { warp.Jump(lanes, target); };
}

INSTRUCTION(Return, "RET") {
  d.Choose({"REL"});
  d.Choose({"NODEC"});
  const Operand address = d.In<uint32_t>();
  return [=, base = Target(d)](Warp& warp, Mask lanes) { JumpEach(warp, lanes, address, base); };
}

INSTRUCTION(BranchIndirectly, "BRX") {
  const Operand address = d.In<uint32_t>();
  return [=, offset = Target(d)](Warp& warp, Mask lanes) {
    JumpEach(warp, lanes, address, warp.next + offset);
  };
}

INSTRUCTION(Exit, "EXIT") {
  return [condition = d.OptionalPredicate()](Warp& warp, Mask lanes) {
    warp.Exit(lanes & MaskOf(warp, condition));
  };
}

INSTRUCTION(ExpectConvergence, "BSSY") {
  const int barrier = ConvergenceBarrier(d);
  Target(d);  // The reconvergence point. It is unused, since BSYNC marks the same place.
  return [=](Warp& warp, Mask lanes) { warp.convergence[barrier] = lanes; };
}

INSTRUCTION(LeaveConvergence, "BREAK") {
  const Operand condition = d.OptionalPredicate();
  return [=, barrier = ConvergenceBarrier(d)](Warp& warp, Mask lanes) {
    warp.convergence[barrier] &= ~(lanes & MaskOf(warp, condition));
  };
}

INSTRUCTION(Converge, "BSYNC") {
  return [barrier = ConvergenceBarrier(d)](Warp& warp, Mask lanes) {
    warp.Wait(lanes, Path::kConvergence, barrier);
  };
}

INSTRUCTION(SynchroniseWarp, "WARPSYNC") {
  if (d.Has("ALL")) return [](Warp& warp, Mask lanes) { warp.Wait(lanes, Path::kWarp, ~Mask{0}); };
  const Operand named = d.In<uint32_t>();
  if (d.Has("COLLECTIVE")) Target(d);
  return [=](Warp& warp, Mask lanes) {
    const auto masks = Read<Mask>(warp, named);
    ForEachLane(lanes, [&](int lane) { warp.Wait(Mask{1} << lane, Path::kWarp, masks[lane]); });
  };
}

INSTRUCTION(SynchroniseBlock, "BAR") {
  d.Ignore({"DEFER_BLOCKING"});
  const bool reduces = d.Choose({"SYNC", "RED"});
  const auto reduction =
      reduces && d.Choose({"POPC", "OR", "AND"}) == 2 ? Warp::kAll : Warp::kCount;
  const int barrier = d.Integer();
  const Operand vote = d.OptionalPredicate();
  return [=](Warp& warp, Mask lanes) {
    warp.reduction = reduction;
    warp.votes |= lanes & MaskOf(warp, vote);
    warp.Wait(lanes, Path::kBlock, barrier);
  };
}

INSTRUCTION(ReadBarrier, "B2R") {
  d.Choose({"RESULT"});
  const Operand to = d.Out<uint32_t>(), nonzero = d.OptionalPredicate();
  return [=](Warp& warp, Mask lanes) {
    Write<uint32_t>(warp, to, lanes, Apply<uint32_t>([&] { return warp.barrier_result; }));
    SetMask(warp, nonzero, lanes, warp.barrier_result ? ~Mask{0} : 0);
  };
}

}  // namespace gpu_count
