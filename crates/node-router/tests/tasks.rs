//! The router hears of every task that ends.

use hostlane_router::tasks::Tasks;

#[tokio::test]
async fn a_task_that_returns_or_panics_is_reported_by_name() {
    let (tasks, mut ended) = Tasks::new();
    tasks.spawn("steady", std::future::pending());
    tasks.spawn("quitter", async {});
    assert_eq!(ended.recv().await.unwrap().to_string(), "the task quitter has ended: it returned");
    tasks.spawn("faulty", async { panic!("a bug") });
    let report = ended.recv().await.unwrap().to_string();
    assert!(report.contains("faulty") && report.contains("a bug"), "{report}");
}
