use proptest::prelude::*;

use super::*;

const CORES: Devices = Devices::Cpu { threads_gained: 2.0 };
const GIB: u64 = 1 << 30;

fn step(wall: f64, operations: f64, exchange: f64) -> Report {
    Report { trains: true, wall, operations, exchange, ..Report::default() }
}

fn with_memory(report: Report, room: u64, share: u64) -> Report {
    Report { memory: Some(Memory { room: room * GIB, share: share * GIB }), ..report }
}

/// The decision, and how many steps it took.
fn decide<const WORKERS: usize>(
    planner: &mut Planner,
    rehearsal: Rehearsal,
    reports: impl Fn(usize) -> [Report; WORKERS],
) -> (Decision, usize) {
    assert!(planner.begin(true));
    for number in 1..100_000 {
        let mut advice = planner.observe(reports(number).into());
        if advice == Advice::Rehearse {
            advice = planner.rehearsed(rehearsal);
        }
        if let Advice::Settle(decision) = advice {
            return (decision, number);
        }
    }
    panic!("the planner never settles");
}

fn speeds(devices: Devices, rehearsal: Rehearsal, reports: [Report; 2]) -> Vec<u64> {
    decide(&mut Planner::new(devices, 2), rehearsal, |_| reports).0.speeds
}

#[test]
fn a_tiny_model_sheds_after_a_few_steps_and_says_why() {
    let reports = |_| [step(0.002, 0.0008, 0.0005); 2];
    let (decision, steps) = decide(&mut Planner::new(CORES, 2), Rehearsal::Took(0.25), reports);
    assert_eq!((decision.speeds, steps), (vec![1], 7));
    let why = "a step takes 2 ms on 2, of which 0.5 ms is exchange, and about 0.6 ms on one";
    assert_eq!(decision.why, why);
}

#[test]
fn cpu_workers_stay_only_if_they_beat_threads() {
    let reports = [step(1.0, 0.95, 0.02); 2];
    assert_eq!(speeds(CORES, Rehearsal::Took(1.2), reports), [1, 1]);
    assert_eq!(speeds(CORES, Rehearsal::Took(1.0), reports), [1]);
}

#[test]
fn slow_steps_are_judged_by_the_fourth_and_one_with_a_save_is_left_out() {
    let reports = |number| [step(if number == 3 { 60.0 } else { 1.0 }, 0.95, 0.02); 2];
    let (decision, steps) = decide(&mut Planner::new(CORES, 2), Rehearsal::Took(1.2), reports);
    assert_eq!((decision.speeds, steps), (vec![1, 1], 3));
}

#[test]
fn a_gpu_is_freed_for_a_small_gain_unless_the_batch_needs_its_memory() {
    let report = step(0.1, 0.05, 0.0);
    assert_eq!(speeds(Devices::Gpu, Rehearsal::Took(1.9), [report; 2]), [1, 1]);
    assert_eq!(speeds(Devices::Gpu, Rehearsal::Took(1.1), [report; 2]), [1]);
    assert_eq!(speeds(Devices::Gpu, Rehearsal::TooLarge, [report; 2]), [1, 1]);
    let tight = with_memory(report, 20, 12);
    assert_eq!(speeds(Devices::Gpu, Rehearsal::Took(1.1), [tight; 2]), [1, 1]);
}

fn kept_of_eight(devices: Devices, growth: f64, report: Report) -> Decision {
    decide(&mut Planner::new(devices, 8), Rehearsal::Took(growth), |_| [report; 8]).0
}

#[test]
fn the_fewest_gpus_are_kept_that_come_near_the_best_time() {
    let kept = |growth, report| kept_of_eight(Devices::Gpu, growth, report).speeds.len();
    let report = step(0.1, 0.08, 0.01);
    assert_eq!([8.0, 2.0, 1.1].map(|growth| kept(growth, report)), [8, 4, 1]);
    // Each must then hold 8 / 3 of the 6 GiB of a share.
    assert_eq!(kept(1.1, with_memory(report, 20, 6)), 3);

    let why = "a step takes 100 ms on 8, of which 10 ms is exchange, and about 110 ms on 4";
    assert_eq!(kept_of_eight(Devices::Gpu, 2.0, report).why, why);
}

#[test]
fn cores_go_to_fewer_workers_where_repeated_work_and_poor_threading_meet() {
    let cores = Devices::Cpu { threads_gained: 8.0 };
    let kept = |growth, report| kept_of_eight(cores, growth, report).speeds.len();
    assert_eq!(kept(3.0, step(1.0, 0.98, 0.01)), 8);
    assert_eq!(kept(3.0, step(1.0, 0.5, 0.1)), 4);
    assert_eq!(kept(1.0, step(1.0, 0.5, 0.1)), 1);
}

#[test]
fn a_change_is_put_in_words() {
    assert_eq!(describe(4, &[1]), "going on with 1 worker of 4");
    assert_eq!(describe(4, &[3, 1]), "going on with 2 workers of 4, with shares of 75% + 25%");
    assert_eq!(describe(2, &[16, 16]), "keeping 2 workers");
}

#[test]
fn divided_loading_counts_for_the_workers() {
    let loading = Report { loading: 0.8, ..step(1.0, 0.1, 0.05) };
    assert_eq!(speeds(CORES, Rehearsal::Took(0.5), [loading; 2]), [1, 1]);
}

#[test]
fn a_short_evaluation_before_training_sheds_nobody() {
    let reports = |number| match number {
        ..100 => [Report { trains: false, ..step(0.002, 0.0001, 0.001) }; 2],
        _ => [step(1.0, 0.95, 0.02); 2],
    };
    let (decision, _) = decide(&mut Planner::new(CORES, 2), Rehearsal::Took(1.2), reports);
    assert_eq!(decision.speeds, [1, 1]);
}

#[test]
fn a_later_model_may_shed_cores_but_not_gpus() {
    for (devices, begins) in [(CORES, true), (Devices::Gpu, false)] {
        let mut planner = Planner::new(devices, 2);
        decide(&mut planner, Rehearsal::Took(2.0), |_| [step(1.0, 0.95, 0.02); 2]);
        assert!(!planner.begin(false));
        assert_eq!(planner.begin(true), begins);
    }
}

#[test]
fn shares_follow_a_lasting_difference_in_speed_only() {
    let (fast, slow) = (step(1.0, 0.3, 0.6), step(1.0, 0.9, 0.0));
    let lasting = |_| [slow, fast];
    let (decision, steps) = decide(&mut Planner::new(CORES, 2), Rehearsal::Took(2.0), lasting);
    assert_eq!((decision.speeds, steps), (vec![8, 24], 9));
    assert!(decision.why.ends_with("worker 0 is slower than worker 1"));

    let passing = |number| if number < 6 { [slow, fast] } else { [slow, slow] };
    let (decision, _) = decide(&mut Planner::new(CORES, 2), Rehearsal::Took(2.0), passing);
    assert_eq!(decision.speeds, [1, 1]);
}

#[test]
fn a_gpu_that_is_short_of_memory_gets_fewer_rows() {
    let report = step(1.0, 0.9, 0.0);
    let reports = [with_memory(report, 70, 10), with_memory(report, 10, 10)];
    assert_eq!(speeds(Devices::Gpu, Rehearsal::Took(2.0), reports), [17, 14]);
    let both_full = [with_memory(report, 10, 10); 2];
    assert_eq!(speeds(Devices::Gpu, Rehearsal::Took(2.0), both_full), [1, 1]);
}

#[test]
fn host_memory_limits_cpu_workers() {
    assert_eq!([0, 2 * GIB, 64 * GIB].map(|free| affordable_workers(8, free)), [1, 3, 8]);
    let planner = Planner::new(CORES, 4);
    assert_eq!(planner.check_host(9 * GIB, 2 * GIB), None);
    assert_eq!(planner.check_host(7 * GIB, 2 * GIB).unwrap().speeds, [1]);
    assert_eq!(Planner::new(Devices::Gpu, 4).check_host(0, GIB), None);
}

#[test]
fn a_plan_reads_back_as_it_was_written() {
    for text in ["1", "2,8:1", "4,8:1+2,9:1", "4,9:20+16+16+12,300:1"] {
        assert_eq!(text.parse::<Plan>().unwrap().to_string(), text);
    }
    for text in [
        "",
        "0",
        "2,8",
        "2,0:1",
        "2,8:1+0",
        "2,8:1+1+1",
        "3,8:1+1,9:1+1+1",
        "2,8:1,9:1+1",
        "2,8:1+2,8:1",
    ] {
        assert!(text.parse::<Plan>().is_err(), "{text}");
    }
}

proptest! {
    #[test]
    fn any_timings_lead_to_a_plan_that_can_be_pinned(
        times in prop::array::uniform4(0.0..1.0_f64),
        growth in 0.0..4.0_f64,
        rooms in prop::array::uniform2(0_u64..40),
        is_gpu: bool,
    ) {
        let report = |rank: usize| {
            with_memory(step(1.0, times[rank], times[rank + 2]), rooms[rank], 10)
        };
        let devices = if is_gpu { Devices::Gpu } else { CORES };
        let speeds = speeds(devices, Rehearsal::Took(growth), [report(0), report(1)]);
        let plan = Plan { workers: 2, changes: vec![(5, speeds)] };
        prop_assert_eq!(plan.to_string().parse(), Ok(plan));
    }
}
